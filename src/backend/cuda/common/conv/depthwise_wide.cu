// Channels-last depthwise convolution with 5x5 or 7x7 filters, which is bound by its multiplications. A lane
// keeps the filters of two channels in registers, and a warp computes one small tile of 64 channels after
// another.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/pairs.cuh"
#include "backend/cuda/plan/conv/compact.h"
#include "backend/cuda/plan/conv/patches.h"
#include "backend/cuda/plan/gemm/tile.h"

namespace ridgeline::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerSm = 3;
constexpr int kChannels = 2 * kWarpSize;
constexpr int kHeight = 2;
constexpr int kWidth = 7;  // Networks for 224 pixels have multiples of it at every scale.

using Tiles = ResultTiles<kHeight, kWidth>;
using Accumulators = float[kHeight * kWidth][2];

struct WideParams {
  CompactWindows windows;
  Tiles tiles;
  FastDivisor batches;  // Each has a tile for every warp.
  int items;            // They list every batch for one block of channels, and then for the next.
  int channels;
  int height;
  int width;
  Epilogue epilogue;
  CompactImages out;
  CompactImages residual;
};

template <Dtype kDtype>
RL_DEVICE float2 load_pair(const std::byte* address, bool wanted) {
  const uint32_t word = wanted ? read_at<uint32_t>(address) : 0;
  return {upcast(word & 0xffffU, kDtype), upcast(word >> 16, kDtype)};
}

// A channel's filter is contiguous, so the block loads them in that order, through shared memory.
template <Dtype kDtype, int kSide>
RL_DEVICE void load_filters(const WideParams& params, int first_channel, float2 (&filters)[kSide * kSide]) {
  constexpr int kArea = kSide * kSide;
  __shared__ uint16_t staged[kChannels * kArea];
  const CompactImages& weight = params.windows.weight;
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kChannels * kArea; first += kThreads) {
    const int index = min(first + static_cast<int>(threadIdx.x), kChannels * kArea - 1);
    const uint16_t bits =
        read_at<uint16_t>(weight.image(min(first_channel + index / kArea, params.channels - 1)) +
                          weight.offset(index % kArea / kSide, index % kSide, 0));
    if (first + threadIdx.x < kChannels * kArea) staged[index] = bits;
  }
  __syncthreads();
  const uint16_t* own = staged + 2 * kArea * ptx::lane_index();
#pragma unroll
  for (int i = 0; i < kArea; ++i) filters[i] = {upcast(own[i], kDtype), upcast(own[kArea + i], kDtype)};
}

template <Dtype kDtype, int kSide, int kStride>
RL_DEVICE void accumulate(const CompactWindows& windows, PixelPlace corner, int channel,
                          const float2 (&filters)[kSide * kSide], Accumulators& acc) {
  const int top = corner.y * kStride - windows.along_h.padding;
  const int left = corner.x * kStride - windows.along_w.padding;
  const std::byte* image = ptx::opaque_copy(windows.x.image(corner.image) + 2 * channel);
#pragma unroll
  for (int y = 0; y < (kHeight - 1) * kStride + kSide; ++y) {
    const unsigned columns = windows.along_h.holds(top + y) ? windows.along_w.input : 0;
    const uint32_t line = windows.x.offset(top + y, left, 0);
#pragma unroll
    for (int x = 0; x < (kWidth - 1) * kStride + kSide; ++x) {
      const float2 input = load_pair<kDtype>(image + (line + x * windows.x.pixel_step),
                                             static_cast<unsigned>(left + x) < columns);
#pragma unroll
      for (int pixel = 0; pixel < kHeight * kWidth; ++pixel) {
        const int along_h = y - pixel / kWidth * kStride;
        const int along_w = x - pixel % kWidth * kStride;
        if (along_h < 0 || along_h >= kSide || along_w < 0 || along_w >= kSide) continue;
        acc[pixel][0] = fmaf(input.x, filters[along_h * kSide + along_w].x, acc[pixel][0]);
        acc[pixel][1] = fmaf(input.y, filters[along_h * kSide + along_w].y, acc[pixel][1]);
      }
    }
  }
}

template <Dtype kDtype>
RL_DEVICE void finish(const WideParams& params, PixelPlace corner, int channel, Accumulators& acc) {
  const Epilogue& epilogue = params.epilogue;
  const auto for_each_value = [&](auto&& change) {
#pragma unroll
    for (int i = 0; i < 2 * kHeight * kWidth; ++i) acc[i / 2][i % 2] = change(acc[i / 2][i % 2], i % 2);
  };
  const auto for_each_pixel = [&](const CompactImages& images, auto&& visit) {
    std::byte* first = images.image(corner.image) + images.offset(corner.y, corner.x, channel);
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i)
      visit(acc[i], first + images.offset(i / kWidth, i % kWidth, 0),
            corner.y + i / kWidth < params.height && corner.x + i % kWidth < params.width);
  };
  if (epilogue.bias.present()) {
    const float bias[] = {epilogue.bias.load({corner.image}, 0, channel),
                          epilogue.bias.load({corner.image}, 0, channel + 1)};
    for_each_value([&](float sum, int half) { return sum + bias[half]; });
  }
  visit_activation<ptx::FastMath>(epilogue.activation, [&](auto function) {
    for_each_value([&](float sum, int) { return function(sum); });
  });
  if (epilogue.residual.present()) {
    for_each_pixel(params.residual, [&](float (&pair)[2], const std::byte* address, bool inside) {
      const float2 term = load_pair<kDtype>(address, inside);
      pair[0] += term.x;
      pair[1] += term.y;
    });
    if (epilogue.relu_after_residual)
      for_each_value([](float sum, int) { return ptx::FastMath::at_least(sum, 0.0F); });
  }
  for_each_pixel(params.out, [&](float (&pair)[2], std::byte* address, bool inside) {
    if (inside) write_at(address, ptx::round_pair<kDtype>(pair[0], pair[1]));
  });
}

template <Dtype kDtype, int kSide, int kStride>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    depthwise_wide(const __grid_constant__ WideParams params) {
  const auto begin = static_cast<int>(int64_t{params.items} * blockIdx.x / gridDim.x);
  const auto end = static_cast<int>(int64_t{params.items} * (blockIdx.x + 1) / gridDim.x);
  float2 filters[kSide * kSide];
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int item = begin; item < end; ++item) {
    const auto [of_channels, batch] = params.batches.divide(item);
    if (item == begin || batch == 0) load_filters<kDtype, kSide>(params, of_channels * kChannels, filters);
    const int tile = batch * kWarps + ptx::warp_index();
    const int channel = of_channels * kChannels + 2 * ptx::lane_index();
    if (tile >= params.tiles.count() || channel >= params.channels) continue;
    const PixelPlace corner = params.tiles.at(tile);
    Accumulators acc = {};
    accumulate<kDtype, kSide, kStride>(params.windows, corner, channel, filters, acc);
    finish<kDtype>(params, corner, channel, acc);
  }
}

template <Dtype kDtype>
auto kernel_for(const WindowAxis& axis) {
  if (axis.filter_size == 7) return &depthwise_wide<kDtype, 7, 1>;
  return axis.stride == 1 ? &depthwise_wide<kDtype, 5, 1> : &depthwise_wide<kDtype, 5, 2>;
}

}  // namespace

void launch_depthwise_wide(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  const Windows& windows = problem.windows;
  const Tiles tiles(windows);
  const int batches = ceil_div(tiles.count(), kWarps);
  const auto channels = static_cast<int>(windows.groups);
  const WideParams params{CompactWindows(problem),
                          tiles,
                          FastDivisor(batches),
                          batches * ceil_div(channels, kChannels),
                          channels,
                          static_cast<int>(windows.along_h.output),
                          static_cast<int>(windows.along_w.output),
                          problem.epilogue,
                          CompactImages(problem.out),
                          CompactImages(problem.epilogue.residual)};
  const auto kernel = windows.x.dtype == Dtype::kFloat16 ? kernel_for<Dtype::kFloat16>(windows.along_h)
                                                         : kernel_for<Dtype::kBfloat16>(windows.along_h);
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(std::min(params.items, kBlocksPerSm * sm_limit), queue.gpu, sm_limit), kThreads},
         &params);
}

}  // namespace ridgeline::gpu
