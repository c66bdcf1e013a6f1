// Depthwise convolution, channels-last. A thread makes a strip of one run of channels, and loads each input
// once for several taps down.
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
constexpr int kFewestRuns = 8;  // Of a block: a cache line of each pixel.
constexpr int kSharingTaps = 3;
static_assert(kMostRunTaps * kFewestRuns * sizeof(VectorValues) <= kSharedBytes);

struct RunsParams {
  CompactWindows windows;
  VectorEpilogue results;
  Strips strips;
  FastDivisor taps;
  FastDivisor filter_size_w;
  FastDivisor runs;     // Of a block.
  int lanes;            // The strips that a block takes at once.
  FastDivisor batches;  // Of that many strips.
  int items;            // Every batch for one block of channels, and then for the next.
};

// Filters lie apart in memory, so a block turns its own round, into [tap][half of a run][run] of float4.
template <Dtype kDtype>
RL_DEVICE void load_filters(const RunsParams& params, int first_channel) {
  constexpr int kInFlight = 7;
  const int runs = params.runs.divisor();
  const int count =
      min(runs * kVectorValues, params.results.filters() - first_channel) * params.filter_size.divisor();
  const CompactImages& weight = params.windows.weight;
  auto* filters = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += kInFlight * kThreads) {
    uint32_t bits[kInFlight];
    int places[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [channel, tap] = params.filter_size.divide(min(first + i * kThreads, count - 1));
      const auto [along_h, along_w] = params.filter_size_w.divide(tap);
      bits[i] = load_bits(weight.image(first_channel + channel) + weight.offset(along_h, along_w, 0), kDtype);
      places[i] = ((2 * tap + (channel >> 2 & 1)) * runs + (channel >> 3)) * 4 + (channel & 3);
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
  RL_DEVICE Strip(const RunsParams& params, PixelPlace corner, int run, int channel)
      : params_(params),
        windows_(params.windows),
        corner_(corner),
        run_(run),
        channels_(ptx::opaque_copy(windows_.x.image(corner.image) + channel * size_of(kDtype))) {}

  RL_DEVICE void accumulate(PixelVectors& acc) const {
    const CompactAxis& axis = windows_.along_h;
    const int sharing = axis.dilation == 1 && axis.stride <= 2 ? axis.filter_size : 0;
    int along_h = 0;
    if (axis.stride == 1) {
      // What is left over would otherwise take its inputs alone.
      if (sharing > kSharingTaps && sharing % kSharingTaps != 0)
        along_h = add_taps<kSharingTaps + 1, 1>(along_h, 1, acc);
#pragma unroll 1
      while (along_h + kSharingTaps <= sharing) along_h = add_taps<kSharingTaps, 1>(along_h, 1, acc);
    } else if constexpr (size_of(kDtype) == 2) {
#pragma unroll 1
      while (along_h + kSharingTaps <= sharing) along_h = add_taps<kSharingTaps, 2>(along_h, 1, acc);
    }
#pragma unroll 1
    while (along_h < axis.filter_size) along_h = add_taps<1, 1>(along_h, axis.stride, acc);
  }

  // Few of a thread's loads are of new lines, too few to keep the memory busy.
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

  // The inputs lie `spacing` lines apart, and a result's first is kStep of them after the one before's.
  // Returns the next tap down.
  template <int kTaps, int kStep>
  RL_DEVICE int add_taps(int along_h, int spacing, PixelVectors& acc) const {
    constexpr int kInputs = (kStripRows - 1) * kStep + kTaps;
    const int top = windows_.along_h.position(corner_.y, along_h);
    const uint32_t line_step = spacing * windows_.x.line_step;
    const int runs = params_.runs.divisor();
    const float4* filters = reinterpret_cast<const float4*>(ptx::dynamic_shared_memory()) +
                            along_h * windows_.along_w.filter_size * 2 * runs + run_;
    int x = windows_.along_w.position(corner_.x, 0);
#pragma unroll 1
    for (int left = windows_.along_w.filter_size; left > 0;
         --left, filters += 2 * runs, x += windows_.along_w.dilation) {
      const uint32_t column = windows_.x.offset(top, x, 0);
      const unsigned lines = windows_.along_w.holds(x) ? windows_.along_h.input : 0;
      Packed inputs[kInputs];
#pragma unroll
      for (int i = 0; i < kInputs; ++i)
        inputs[i] = Packed::at(channels_ + (column + i * line_step),
                               static_cast<unsigned>(top + i * spacing) < lines);
      add_half<kTaps, kStep, 0>(inputs, filters, acc);
      add_half<kTaps, kStep, 1>(inputs, filters + runs, acc);
    }
    return along_h + kTaps;
  }

  template <int kTaps, int kStep, int kHalf, int kInputs>
  RL_DEVICE void add_half(const Packed (&inputs)[kInputs], const float4* filters, PixelVectors& acc) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const float4 quad = filters[tap * params_.filter_size_w.divisor() * 2 * params_.runs.divisor()];
      const float factors[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4 * kStripRows; ++i) {
        const int value = 4 * kHalf + i % 4;
        acc[i / 4][value] = fmaf(inputs[i / 4 * kStep + tap][value], factors[i % 4], acc[i / 4][value]);
      }
    }
  }

  const RunsParams& params_;
  const CompactWindows& windows_;
  PixelPlace corner_;
  int run_;
  const std::byte* channels_;  // Its run, in the first pixel of its image.
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    depthwise_vectorized(const __grid_constant__ RunsParams params) {
  const auto [lane, run] = params.runs.divide(static_cast<int>(threadIdx.x));
  const auto begin = static_cast<int>(int64_t{params.items} * blockIdx.x / gridDim.x);
  const auto end = static_cast<int>(int64_t{params.items} * (blockIdx.x + 1) / gridDim.x);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int item = begin; item < end; ++item) {
    const auto [of_channels, batch] = params.batches.divide(item);
    const int first_channel = of_channels * params.runs.divisor() * kVectorValues;
    const int channel = first_channel + run * kVectorValues;
    const int index = batch * params.lanes + lane;
    const bool has_run = lane < params.lanes && channel < params.results.filters();
    const bool is_first = item == begin || batch == 0;
#pragma unroll 1
    for (int ahead = is_first ? 0 : 1; ahead < min(2, end - item); ++ahead) {
      if (const int later = index + ahead * params.lanes; has_run && later < params.strips.count())
        Strip<kDtype>(params, params.strips.at(later), run, channel).prefetch();
    }
    if (is_first) {
      __syncthreads();
      load_filters<kDtype>(params, first_channel);
      __syncthreads();
    }
    if (!has_run || index >= params.strips.count()) continue;
    const PixelPlace corner = params.strips.at(index);
    PixelVectors acc = {};
    Strip<kDtype>(params, corner, run, channel).accumulate(acc);
    params.results.finish<kDtype, 1>(corner, channel, acc);
  }
}

auto kernel_for(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return &depthwise_vectorized<Dtype::kFloat32>;
  return dtype == Dtype::kFloat16 ? &depthwise_vectorized<Dtype::kFloat16>
                                  : &depthwise_vectorized<Dtype::kBfloat16>;
}

// The fewest that leave no block short, and that end on a sector.
int runs_of_block(const Windows& windows) {
  constexpr int kMostRuns = 32;
  const auto all = static_cast<int>(windows.groups / kVectorValues);
  for (int runs = kFewestRuns;
       runs <= kMostRuns && runs * windows.filter_area() * sizeof(VectorValues) <= kSharedBytes; ++runs) {
    if (runs == all || (all % runs == 0 && runs % 2 == 0)) return runs;
  }
  return std::min(all, kFewestRuns);
}

}  // namespace

void launch_depthwise_vectorized(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  // With only a few items for each block, the hardware spreads them more evenly than a loop.
  constexpr int kFewestItemsInLoop = 3;
  const Windows& windows = problem.windows;
  const Strips strips(windows);
  const auto taps = static_cast<int>(windows.filter_area());
  const int runs = runs_of_block(windows);
  const int batches = ceil_div(strips.count(), kThreads / runs);
  const RunsParams params{CompactWindows(problem),
                          VectorEpilogue(problem),
                          strips,
                          FastDivisor(taps),
                          FastDivisor(static_cast<int>(windows.along_w.filter_size)),
                          FastDivisor(runs),
                          kThreads / runs,
                          FastDivisor(batches),
                          batches * static_cast<int>(ceil_div(windows.groups, runs * kVectorValues))};
  const int resident = kBlocksPerSm * sm_limit;
  const int blocks = params.items < kFewestItemsInLoop * resident ? params.items : resident;
  launch(queue, reinterpret_cast<const void*>(kernel_for(windows.x.dtype)),
         {looping_grid(blocks, queue.gpu, sm_limit), kThreads, taps * runs * int{sizeof(VectorValues)}},
         &params);
}

}  // namespace ridgeline::gpu
