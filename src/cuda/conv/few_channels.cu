// Convolutions of up to four channels, such as a network's first. A block keeps some filters in shared
// memory, and for each square of results the patch under it. A thread's share of one step of K is one tap, so
// it reads one pixel of the patch.
#include "cuda/conv/launch.h"
#include "cuda/conv/result_runs.cuh"
#include "cuda/ptx/execution.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared_memory.cuh"

namespace ridgeline::gpu {
namespace {

using Layout = FewChannelsLayout;
using Pixel = Words<Layout::kPixelBytes>;

constexpr int kBlocksPerSm = 2;
constexpr int kWarpLines = 2;
constexpr int kColumnBlocks = Layout::kFilters / 8;
constexpr int kNoTap = -1;

using Sums = float[kWarpLines][kColumnBlocks][4];

struct FewChannelsParams {
  ConvProblem problem;
  Layout layout;
  Squares squares;
  FastDivisor squares_count;
  FastDivisor padded_taps;
  FastDivisor taps_across;
  FastDivisor patch_width;
  int patch_pixels;
  int items;  // Every square for one block of filters, and then for the next.
  bool whole_results;
};

// A pixel of an image or of a filter, and where it goes.
struct PixelMove {
  const std::byte* source;  // Null for zeros.
  int destination;
};

// Many loads are in flight before the first is used.
template <class MoveAt>
RL_DEVICE void gather_pixels(int count, int channels, int64_t channel_stride, MoveAt&& move_at) {
  constexpr int kInFlight = 6;
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += kInFlight * kSquareThreads) {
    uint32_t values[kInFlight][Layout::kChannels] = {};
    int destinations[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kSquareThreads >= count) break;
      const PixelMove move = move_at(first + i * kSquareThreads);
      destinations[i] = move.destination;
#pragma unroll
      for (int channel = 0; channel < Layout::kChannels; ++channel) {
        if (move.source != nullptr && channel < channels)
          values[i][channel] = read_at<uint16_t>(move.source + 2 * channel * channel_stride);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kSquareThreads >= count) break;
      write_at(ptx::dynamic_shared_memory() + destinations[i],
               Pixel{{values[i][0] | values[i][1] << 16, values[i][2] | values[i][3] << 16}});
    }
  }
}

// As [step][pair of column blocks][lane][block of the pair], so that a lane reads its operands as vectors.
template <Dtype kDtype>
RL_DEVICE void load_filters(const FewChannelsParams& params, int first_filter) {
  const ConvProblem& problem = params.problem;
  Matrix weight = problem.weight;
  weight.dtype = kDtype;
  const auto move_at = [&](int index) {
    const auto [filter, tap] = params.padded_taps.divide(index);
    const auto [down, across] = params.taps_across.divide(tap);
    const int column = interleaved_filter(filter);
    const int lane = column % 8 * Layout::kStepTaps + tap % Layout::kStepTaps;
    const int pair = tap / Layout::kStepTaps * (kColumnBlocks / 2) + column / 16;
    const bool exists = down < problem.windows.down.taps && first_filter + filter < problem.filters;
    return PixelMove{exists ? weight.address({first_filter + filter, down}, across, 0) : nullptr,
                     ((pair * kWarpSize + lane) * 2 + column / 8 % 2) * Layout::kPixelBytes};
  };
  gather_pixels(Layout::kFilters * params.padded_taps.divisor(), static_cast<int>(problem.windows.channels),
                weight.column_stride, move_at);
}

template <Dtype kDtype>
RL_DEVICE void load_patch(const FewChannelsParams& params, PixelPlace corner) {
  const Windows& windows = params.problem.windows;
  Matrix x = windows.x;
  x.dtype = kDtype;
  const int64_t top = windows.down.position(corner.y, 0);
  const int64_t left = windows.across.position(corner.x, 0);
  x.data = x.address({corner.image, top}, left, 0);
  const auto move_at = [&](int index) {
    const auto [line, column] = params.patch_width.divide(index);
    const bool exists = windows.down.holds(top + line) && windows.across.holds(left + column);
    return PixelMove{exists ? x.address({0, line}, column, 0) : nullptr,
                     static_cast<int>(params.layout.patch) + index * Layout::kPixelBytes};
  };
  gather_pixels(params.patch_pixels, static_cast<int>(windows.channels), x.column_stride, move_at);
}

// `own` is this thread's first result, in its square.
template <Dtype kDtype>
RL_DEVICE void multiply(const FewChannelsParams& params, PixelPlace own, Sums& sums) {
  const Windows& windows = params.problem.windows;
  const std::byte* shared = ptx::dynamic_shared_memory();
  const int lane = ptx::lane_index();
  const int line_step =
      static_cast<int>(windows.down.stride) * params.patch_width.divisor() * Layout::kPixelBytes;
  const int column_step = static_cast<int>(windows.across.stride) * Layout::kPixelBytes;
  const std::byte* window = shared + params.layout.patch + own.y * line_step + own.x * column_step;
  const int* offsets =
      reinterpret_cast<const int*>(shared + params.layout.tap_offsets) + lane % Layout::kStepTaps;
  const auto* filters = reinterpret_cast<const uint4*>(shared) + lane;
#pragma unroll 2
  for (int step = 0; step < static_cast<int>(params.layout.steps); ++step) {
    const int offset = offsets[step * Layout::kStepTaps];
    uint32_t inputs[kWarpLines][4];
#pragma unroll
    for (int i = 0; i < 2 * kWarpLines; ++i) {
      // A filter's zeros would not silence a NaN.
      const Pixel pixel = offset == kNoTap
                              ? Pixel{}
                              : read_at<Pixel>(window + offset + i / 2 * line_step + i % 2 * 8 * column_step);
      inputs[i / 2][i % 2] = pixel.words[0];
      inputs[i / 2][i % 2 + 2] = pixel.words[1];
    }
#pragma unroll
    for (int block = 0; block < kColumnBlocks; block += 2, filters += kWarpSize) {
      const uint4 pair = *filters;
#pragma unroll
      for (int line = 0; line < kWarpLines; ++line) {
        ptx::warp_mma<kDtype>(sums[line][block], inputs[line], pair.x, pair.y);
        ptx::warp_mma<kDtype>(sums[line][block + 1], inputs[line], pair.z, pair.w);
      }
    }
  }
}

RL_DEVICE void list_taps(const FewChannelsParams& params) {
  const Windows& windows = params.problem.windows;
  auto* offsets = reinterpret_cast<int*>(ptx::dynamic_shared_memory() + params.layout.tap_offsets);
  for (auto tap = static_cast<int>(threadIdx.x); tap < params.padded_taps.divisor(); tap += kSquareThreads) {
    const auto [down, across] = params.taps_across.divide(tap);
    const int64_t pixel =
        down * windows.down.dilation * params.patch_width.divisor() + across * windows.across.dilation;
    offsets[tap] = down < windows.down.taps ? static_cast<int>(pixel) * Layout::kPixelBytes : kNoTap;
  }
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kSquareThreads, kBlocksPerSm)
    few_channels(const __grid_constant__ FewChannelsParams params) {
  const int lane = ptx::lane_index();
  const PixelPlace own{0, ptx::warp_index() * kWarpLines, lane / 4};
  const auto begin = static_cast<int>(int64_t{params.items} * blockIdx.x / gridDim.x);
  const auto end = static_cast<int>(int64_t{params.items} * (blockIdx.x + 1) / gridDim.x);
  list_taps(params);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int item = begin; item < end; ++item) {
    const auto [of_filters, square] = params.squares_count.divide(item);
    const PixelPlace corner = params.squares.at(square);
    __syncthreads();
    if (item == begin || square == 0) load_filters<kDtype>(params, of_filters * Layout::kFilters);
    load_patch<kDtype>(params, corner);
    __syncthreads();
    Sums sums = {};
    multiply<kDtype>(params, own, sums);
#pragma unroll
    for (int first = 0; first < Layout::kFilters; first += kInterleavedFilters) {
      PixelRuns runs;
#pragma unroll
      for (int i = 0; i < kRunPixels * kRunValues; ++i) {
        const int pixel = i / kRunValues;
        runs[pixel][i % kRunValues] = sums[pixel / 2][first / 8 + i % kRunValues / 2][pixel % 2 * 2 + i % 2];
      }
      finish_runs<kDtype, 2>(params.problem, params.whole_results,
                             {corner.image, corner.y + own.y, corner.x + own.x},
                             of_filters * Layout::kFilters + first + lane % 4 * kRunValues, runs);
    }
  }
}

}  // namespace

void launch_few_channels(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  const Windows& windows = problem.windows;
  const auto divisor = [](int64_t size) { return FastDivisor(static_cast<int>(size)); };
  const Layout layout(windows);
  const Squares squares(windows);
  const FewChannelsParams params{
      problem,
      layout,
      squares,
      divisor(squares.count()),
      divisor(layout.steps * Layout::kStepTaps),
      divisor(windows.across.taps),
      divisor(patch_side(windows.across)),
      static_cast<int>(patch_side(windows.down) * patch_side(windows.across)),
      squares.count() * static_cast<int>(ceil_div(problem.filters, Layout::kFilters)),
      has_runs_of_results(problem)};
  const auto kernel =
      windows.x.dtype == Dtype::kFloat16 ? &few_channels<Dtype::kFloat16> : &few_channels<Dtype::kBfloat16>;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(std::min(params.items, kBlocksPerSm * sm_limit), queue.gpu, sm_limit), kSquareThreads,
          static_cast<int>(layout.total)},
         &params);
}

}  // namespace ridgeline::gpu
