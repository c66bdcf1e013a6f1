// Convolution of up to four input channels, such as a network's first layer, with mma.sync. A block keeps 64
// filters in shared memory, and the input patch under one square of results. In each step of K a thread
// supplies one filter position. The filters are the A operand, so that B is a pixel as it lies in the patch.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/conv/vector_epilogue.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"

namespace ridgeline::gpu {
namespace {

using Layout = FewChannelsLayout;
using Pixel = Words<Layout::kPixelBytes>;
using FilterPair = Words<2 * Layout::kPixelBytes>;

constexpr int kBlocksPerSm = 2;
constexpr int kWarpLines = 2;
constexpr int kLineBlocks = kSquareSide / 8;
// A thread holds the (lane / 4)th vector of filters, as this many pairs.
constexpr int kFilterPairs = kVectorValues / 2;

using Accumulators = float[kWarpLines][kLineBlocks][kFilterPairs][4];

// Locates the pixel under one filter position, at `exists` times the window's offset plus `offset`. The
// positions that pad the last step of K thus read a pixel of zeros, since a zero in the filter would not
// cancel a NaN.
struct alignas(8) PatchOffset {
  int exists;
  int offset;
};
static_assert(sizeof(PatchOffset) == Layout::kOffsetBytes);

struct FewChannelsParams {
  CompactWindows windows;
  VectorEpilogue results;
  Squares squares;
  FastDivisor square_count;
  FastDivisor padded_area;
  FastDivisor filter_size_w;
  FastDivisor patch_width;
  int patch_pixels;
  int patch;  // This and `offset_table` are byte offsets into shared memory, as in FewChannelsLayout.
  int offset_table;
  int items;  // Work items list every square for one block of filters, and then for the next.
};

// The source of one pixel of an image or of a filter, and its destination in shared memory.
struct PixelMove {
  const std::byte* image;
  uint32_t offset;
  bool exists;  // A pixel that does not exist is written as zeros.
  int destination;
};

// Copies pixels to shared memory, with many loads in flight before the first is used. A pixel's two words are
// stored kWordStep bytes apart.
template <int kWordStep, class MoveAt>
RL_DEVICE void gather_pixels(int count, int channels, uint32_t channel_step, MoveAt&& move_at) {
  constexpr int kInFlight = 6;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight * kSquareThreads) {
    uint32_t values[kInFlight][Layout::kChannels] = {};
    int destinations[kInFlight] = {};
    const auto index_of = [&](int i) { return first + i * kSquareThreads + static_cast<int>(threadIdx.x); };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i == kInFlight / 3 && first + i * kSquareThreads >= count) break;
      const PixelMove move = move_at(index_of(i));
      const int present = move.exists && index_of(i) < count ? channels : 0;
      destinations[i] = move.destination;
#pragma unroll
      for (int channel = 0; channel < Layout::kChannels; ++channel) {
        const std::byte* source = move.image + (move.offset + channel * channel_step);
        if (channel < present) values[i][channel] = read_at<uint16_t>(source);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      auto* words = reinterpret_cast<uint32_t*>(ptx::dynamic_shared_memory() + destinations[i]);
      if (index_of(i) < count) {
        words[0] = __byte_perm(values[i][0], values[i][1], 0x5410);
        words[kWordStep / 4] = __byte_perm(values[i][2], values[i][3], 0x5410);
      }
    }
  }
}

// Stores the filters as [step of K][pair of filters][lane], so that a lane reads each MMA operand as a
// vector.
RL_DEVICE void load_filters(const FewChannelsParams& params, int first_filter) {
  const CompactWindows& windows = params.windows;
  const auto move_at = [&](int index) {
    const auto [filter, filter_pos] = params.padded_area.divide(index);
    const auto [along_h, along_w] = params.filter_size_w.divide(filter_pos);
    const auto [vector, in_vector] = FastDivisor::Result{filter >> 3, filter & 7};
    const int lane = vector * Layout::kPositionsPerMma + (filter_pos & 3);
    const int pair = (filter_pos >> 2) * kFilterPairs + (in_vector >> 1);
    return PixelMove{
        windows.weight.image(first_filter + filter), windows.weight.offset(along_h, along_w, 0),
        along_h < windows.along_h.filter_size && first_filter + filter < params.results.filters(),
        (pair * kWarpSize + lane) * int{sizeof(FilterPair)} + (in_vector & 1) * 4};
  };
  gather_pixels<8>(Layout::kFilters * params.padded_area.divisor(), windows.channels,
                   windows.weight.channel_step, move_at);
}

RL_DEVICE void load_patch(const FewChannelsParams& params, PixelPlace corner) {
  const CompactWindows& windows = params.windows;
  const std::byte* image = ptx::opaque_copy(windows.x.image(corner.image));
  const int top = windows.along_h.position(corner.y, 0);
  const int left = windows.along_w.position(corner.x, 0);
  const auto move_at = [&](int index) {
    const auto [line, column] = params.patch_width.divide(index);
    return PixelMove{image, windows.x.offset(top + line, left + column, 0),
                     windows.along_h.holds(top + line) && windows.along_w.holds(left + column),
                     params.patch + index * Layout::kPixelBytes};
  };
  gather_pixels<4>(params.patch_pixels, windows.channels, windows.x.channel_step, move_at);
}

template <Dtype kDtype>
RL_DEVICE void multiply(const FewChannelsParams& params, int first_line, Accumulators& acc) {
  const CompactWindows& windows = params.windows;
  const std::byte* shared = ptx::dynamic_shared_memory();
  const int lane = ptx::lane_index();
  int places[kWarpLines * kLineBlocks];
#pragma unroll
  for (int i = 0; i < kWarpLines * kLineBlocks; ++i) {
    const int pixel = (first_line + i / kLineBlocks) * windows.along_h.stride * params.patch_width.divisor() +
                      (i % kLineBlocks * 8 + lane / 4) * windows.along_w.stride;
    places[i] = static_cast<int>(ptx::keep(pixel * Layout::kPixelBytes));
  }
  const PatchOffset* filter_pos =
      reinterpret_cast<const PatchOffset*>(shared + params.offset_table) + lane % Layout::kPositionsPerMma;
  const FilterPair* filters = reinterpret_cast<const FilterPair*>(shared) + lane;
#pragma unroll 2
  for (int left = params.padded_area.divisor(); left > 0;
       left -= Layout::kPositionsPerMma, filter_pos += Layout::kPositionsPerMma) {
    const PatchOffset own = *filter_pos;
    Pixel pixels[kWarpLines * kLineBlocks];
#pragma unroll
    for (int i = 0; i < kWarpLines * kLineBlocks; ++i)
      pixels[i] = read_at<Pixel>(shared + (own.exists * places[i] + own.offset));
#pragma unroll
    for (int pair = 0; pair < kFilterPairs; ++pair, filters += kWarpSize) {
      const FilterPair operand = *filters;
#pragma unroll
      for (int i = 0; i < kWarpLines * kLineBlocks; ++i)
        ptx::warp_mma<kDtype>(acc[i / kLineBlocks][i % kLineBlocks][pair], operand.words, pixels[i].words[0],
                              pixels[i].words[1]);
    }
  }
}

RL_DEVICE void build_offset_table(const FewChannelsParams& params) {
  const CompactWindows& windows = params.windows;
  std::byte* shared = ptx::dynamic_shared_memory();
  const int zeros = params.patch + params.patch_pixels * Layout::kPixelBytes;
  if (threadIdx.x == 0) write_at(shared + zeros, Pixel{});
#pragma unroll 1
  for (auto filter_pos = static_cast<int>(threadIdx.x); filter_pos < params.padded_area.divisor();
       filter_pos += kSquareThreads) {
    const auto [along_h, along_w] = params.filter_size_w.divide(filter_pos);
    const int pixel = along_h * windows.along_h.dilation * params.patch_width.divisor() +
                      along_w * windows.along_w.dilation;
    reinterpret_cast<PatchOffset*>(shared + params.offset_table)[filter_pos] =
        along_h < windows.along_h.filter_size ? PatchOffset{1, params.patch + pixel * Layout::kPixelBytes}
                                              : PatchOffset{0, zeros};
  }
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kSquareThreads, kBlocksPerSm)
    few_channels(const __grid_constant__ FewChannelsParams params) {
  const int lane = ptx::lane_index();
  const int first_line = ptx::warp_index() * kWarpLines;
  const auto begin = static_cast<int>(int64_t{params.items} * blockIdx.x / gridDim.x);
  const auto end = static_cast<int>(int64_t{params.items} * (blockIdx.x + 1) / gridDim.x);
  build_offset_table(params);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int item = begin; item < end; ++item) {
    const auto [of_filters, square] = params.square_count.divide(item);
    const PixelPlace corner = params.squares.at(square);
    __syncthreads();
    if (item == begin || square == 0) load_filters(params, of_filters * Layout::kFilters);
    load_patch(params, corner);
    __syncthreads();
    Accumulators acc = {};
    multiply<kDtype>(params, first_line, acc);
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      PixelVectors vectors;
#pragma unroll
      for (int i = 0; i < kVectorPixels * kVectorValues; ++i) {
        const int pixel = i / kVectorValues;
        vectors[pixel][i % kVectorValues] =
            acc[pixel / 2][block][i % kVectorValues / 2][i % 2 * 2 + pixel % 2];
      }
      params.results.finish<kDtype, 2>(
          {corner.image, corner.y + first_line, corner.x + 8 * block + lane % 4 * 2},
          of_filters * Layout::kFilters + lane / 4 * kVectorValues, vectors);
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
      CompactWindows(problem),
      VectorEpilogue(problem),
      squares,
      divisor(squares.count()),
      divisor(layout.padded_area),
      divisor(windows.along_w.filter_size),
      divisor(patch_side(windows.along_w)),
      static_cast<int>(layout.patch_pixels),
      static_cast<int>(layout.patch),
      static_cast<int>(layout.offset_table),
      squares.count() * static_cast<int>(ceil_div(problem.filters, Layout::kFilters))};
  const auto kernel =
      windows.x.dtype == Dtype::kFloat16 ? &few_channels<Dtype::kFloat16> : &few_channels<Dtype::kBfloat16>;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(std::min(params.items, kBlocksPerSm * sm_limit), queue.gpu, sm_limit), kSquareThreads,
          static_cast<int>(layout.total)},
         &params);
}

}  // namespace ridgeline::gpu
