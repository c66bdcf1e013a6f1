// Channels-last depthwise convolution. A thread computes a strip for one vector of channels, and loads each
// input once for several filter rows.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/conv/vector_epilogue.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 2;
constexpr int kSharedBytes = 48 << 10;
constexpr int kFewestVectors = 8;  // A block takes at least one cache line of each pixel.
constexpr int kSharingRows = 3;
static_assert(kMaxVectorizedFilterArea * kFewestVectors * sizeof(VectorValues) <= kSharedBytes);

struct VectorizedParams {
  CompactWindows windows;
  VectorEpilogue results;
  Strips strips;
  FastDivisor filter_area;
  FastDivisor filter_size_w;
  FastDivisor vectors;  // The number of channel vectors that a block takes.
  int lanes;            // The number of strips that a block takes at once.
  FastDivisor batches;  // The number of batches, each of `lanes` strips.
  int items;            // Work items list every batch for one block of channels, and then for the next.
};

// Neighbouring channels' filters lie apart in memory, so a block transposes its filters into shared memory,
// as float4[filter position][half of a vector][vector].
template <Dtype kDtype>
RL_DEVICE void load_filters(const VectorizedParams& params, int first_channel) {
  constexpr int kInFlight = 7;
  const int vectors = params.vectors.divisor();
  const int count =
      min(vectors * kVectorValues, params.results.filters() - first_channel) * params.filter_area.divisor();
  const CompactImages& weight = params.windows.weight;
  auto* filters = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += kInFlight * kThreads) {
    uint32_t bits[kInFlight];
    int places[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [channel, filter_pos] = params.filter_area.divide(min(first + i * kThreads, count - 1));
      const auto [along_h, along_w] = params.filter_size_w.divide(filter_pos);
      bits[i] = load_bits(weight.image(first_channel + channel) + weight.offset(along_h, along_w, 0), kDtype);
      places[i] = ((2 * filter_pos + (channel >> 2 & 1)) * vectors + (channel >> 3)) * 4 + (channel & 3);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) filters[places[i]] = upcast(bits[i], kDtype);
    }
  }
}

template <Dtype kDtype>
class Strip {
 public:
  RL_DEVICE Strip(const VectorizedParams& params, PixelPlace corner, int vector, int channel)
      : params_(params),
        windows_(params.windows),
        corner_(corner),
        vector_(vector),
        channels_(ptx::opaque_copy(windows_.x.image(corner.image) + channel * size_of(kDtype))) {}

  RL_DEVICE void accumulate(PixelVectors& acc) const {
    const CompactAxis& axis = windows_.along_h;
    const int sharing = axis.dilation == 1 && axis.stride <= 2 ? axis.filter_size : 0;
    int along_h = 0;
    if (axis.stride == 1) {
      // Take one more filter row first, since a leftover row would load its inputs for itself alone.
      if (sharing > kSharingRows && sharing % kSharingRows != 0)
        along_h = add_filter_rows<kSharingRows + 1, 1>(along_h, 1, acc);
#pragma unroll 1
      while (along_h + kSharingRows <= sharing) along_h = add_filter_rows<kSharingRows, 1>(along_h, 1, acc);
    } else if constexpr (size_of(kDtype) == 2) {
#pragma unroll 1
      while (along_h + kSharingRows <= sharing) along_h = add_filter_rows<kSharingRows, 2>(along_h, 1, acc);
    }
#pragma unroll 1
    while (along_h < axis.filter_size) along_h = add_filter_rows<1, 1>(along_h, axis.stride, acc);
  }

  // Prefetches the strip's inputs into L2. Too few of a thread's own loads touch new cache lines to keep the
  // memory busy.
  RL_DEVICE void prefetch() const {
    const int x = min(max(windows_.along_w.position(corner_.x, windows_.along_w.filter_size >> 1), 0),
                      windows_.along_w.input - 1);
    const int top = windows_.along_h.position(corner_.y, windows_.along_h.filter_size >> 1);
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      const std::byte* address = channels_ + windows_.x.offset(top + row, x, 0);
      if (windows_.along_h.holds(top + row)) ptx::prefetch(address);
    }
  }

 private:
  using Packed = PackedVector<kDtype>;

  // Accumulates kFilterRows filter rows from `along_h` on, and returns the next filter row. The inputs lie
  // `spacing` image rows apart, and each result starts kStep inputs after the one before.
  template <int kFilterRows, int kStep>
  RL_DEVICE int add_filter_rows(int along_h, int spacing, PixelVectors& acc) const {
    constexpr int kInputs = (kStripRows - 1) * kStep + kFilterRows;
    const int top = windows_.along_h.position(corner_.y, along_h);
    const uint32_t line_step = spacing * windows_.x.line_step;
    const int vectors = params_.vectors.divisor();
    const float4* filters = reinterpret_cast<const float4*>(ptx::dynamic_shared_memory()) +
                            along_h * windows_.along_w.filter_size * 2 * vectors + vector_;
    int x = windows_.along_w.position(corner_.x, 0);
#pragma unroll 1
    for (int left = windows_.along_w.filter_size; left > 0;
         --left, filters += 2 * vectors, x += windows_.along_w.dilation) {
      const uint32_t column = windows_.x.offset(top, x, 0);
      const unsigned lines = windows_.along_w.holds(x) ? windows_.along_h.input : 0;
      Packed inputs[kInputs];
#pragma unroll
      for (int i = 0; i < kInputs; ++i)
        inputs[i] = Packed::at(channels_ + (column + i * line_step),
                               static_cast<unsigned>(top + i * spacing) < lines);
      add_half<kFilterRows, kStep, 0>(inputs, filters, acc);
      add_half<kFilterRows, kStep, 1>(inputs, filters + vectors, acc);
    }
    return along_h + kFilterRows;
  }

  template <int kFilterRows, int kStep, int kHalf, int kInputs>
  RL_DEVICE void add_half(const Packed (&inputs)[kInputs], const float4* filters, PixelVectors& acc) const {
#pragma unroll
    for (int row = 0; row < kFilterRows; ++row) {
      const float4 quad = filters[row * params_.filter_size_w.divisor() * 2 * params_.vectors.divisor()];
      const float factors[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4 * kStripRows; ++i) {
        const int value = 4 * kHalf + i % 4;
        acc[i / 4][value] = fmaf(inputs[i / 4 * kStep + row][value], factors[i % 4], acc[i / 4][value]);
      }
    }
  }

  const VectorizedParams& params_;
  const CompactWindows& windows_;
  PixelPlace corner_;
  int vector_;
  const std::byte* channels_;  // The address of this thread's channel vector in the first pixel of its image.
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    depthwise_vectorized(const __grid_constant__ VectorizedParams params) {
  const auto [lane, vector] = params.vectors.divide(static_cast<int>(threadIdx.x));
  const auto begin = static_cast<int>(int64_t{params.items} * blockIdx.x / gridDim.x);
  const auto end = static_cast<int>(int64_t{params.items} * (blockIdx.x + 1) / gridDim.x);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int item = begin; item < end; ++item) {
    const auto [of_channels, batch] = params.batches.divide(item);
    const int first_channel = of_channels * params.vectors.divisor() * kVectorValues;
    const int channel = first_channel + vector * kVectorValues;
    const int index = batch * params.lanes + lane;
    const bool has_vector = lane < params.lanes && channel < params.results.filters();
    const bool is_first = item == begin || batch == 0;
#pragma unroll 1
    for (int ahead = is_first ? 0 : 1; ahead < min(2, end - item); ++ahead) {
      if (const int later = index + ahead * params.lanes; has_vector && later < params.strips.count())
        Strip<kDtype>(params, params.strips.at(later), vector, channel).prefetch();
    }
    if (is_first) {
      __syncthreads();
      load_filters<kDtype>(params, first_channel);
      __syncthreads();
    }
    if (!has_vector || index >= params.strips.count()) continue;
    const PixelPlace corner = params.strips.at(index);
    PixelVectors acc = {};
    Strip<kDtype>(params, corner, vector, channel).accumulate(acc);
    params.results.finish<kDtype, 1>(corner, channel, acc);
  }
}

auto kernel_for(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return &depthwise_vectorized<Dtype::kFloat32>;
  return dtype == Dtype::kFloat16 ? &depthwise_vectorized<Dtype::kFloat16>
                                  : &depthwise_vectorized<Dtype::kBfloat16>;
}

// Returns the fewest channel vectors for a block that leave no block short and that end on a memory sector.
int vectors_of_block(const Windows& windows) {
  constexpr int kMostVectors = 32;
  const auto all = static_cast<int>(windows.groups / kVectorValues);
  for (int vectors = kFewestVectors;
       vectors <= kMostVectors && vectors * windows.filter_area() * sizeof(VectorValues) <= kSharedBytes;
       ++vectors) {
    if (vectors == all || (all % vectors == 0 && vectors % 2 == 0)) return vectors;
  }
  return std::min(all, kFewestVectors);
}

}  // namespace

void launch_depthwise_vectorized(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  // With only a few items for each block, the hardware's scheduler spreads them more evenly than a loop.
  constexpr int kFewestItemsInLoop = 3;
  const Windows& windows = problem.windows;
  const Strips strips(windows);
  const auto filter_area = static_cast<int>(windows.filter_area());
  const int vectors = vectors_of_block(windows);
  const int batches = ceil_div(strips.count(), kThreads / vectors);
  const VectorizedParams params{
      CompactWindows(problem),
      VectorEpilogue(problem),
      strips,
      FastDivisor(filter_area),
      FastDivisor(static_cast<int>(windows.along_w.filter_size)),
      FastDivisor(vectors),
      kThreads / vectors,
      FastDivisor(batches),
      batches * static_cast<int>(ceil_div(windows.groups, vectors * kVectorValues))};
  const int resident = kBlocksPerSm * sm_limit;
  const int blocks = params.items < kFewestItemsInLoop * resident ? params.items : resident;
  launch(queue, reinterpret_cast<const void*>(kernel_for(windows.x.dtype)),
         {looping_grid(blocks, queue.gpu, sm_limit), kThreads,
          filter_area * vectors * int{sizeof(VectorValues)}},
         &params);
}

}  // namespace ridgeline::gpu
