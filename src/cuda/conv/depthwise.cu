// Convolutions whose filters see one channel each. A thread makes a strip: a few results, one below the
// other.
#include "cuda/conv/launch.h"
#include "cuda/ptx/execution.cuh"
#include "cuda/quantize/packed_run.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kStripRows = 4;
constexpr int kBlockRuns = 8;
constexpr int kBlockChannels = kBlockRuns * kRunValues;
constexpr int kBlockStrips = kThreads / kBlockRuns;

struct DepthwiseParams {
  ConvProblem problem;
  FastDivisor outputs_across;
  FastDivisor strips_down;
  FastDivisor taps;
  FastDivisor taps_across;
  FastDivisor filters;
  // Of the work: the channels (or blocks of them) that come before the next strip, or the reverse.
  FastDivisor fastest;
  bool channels_first;
  int strips;
  int blocks;
};

RL_DEVICE Windows::Place strip_at(const DepthwiseParams& params, int index) {
  const auto [line, x] = params.outputs_across.divide(index);
  const auto [image, down] = params.strips_down.divide(line);
  return {image, down * kStripRows, x};
}

// Calls visit(down, across, addresses) for each tap, with the address of each row's input, or null.
template <class Visit>
RL_DEVICE void for_each_tap(const Windows& windows, const Windows::Place& strip, int64_t channel,
                            Visit&& visit) {
  for (int down = 0; down < windows.down.taps; ++down) {
    const std::byte* lines[kStripRows];
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      const int64_t y = windows.down.position(strip.y + row, down);
      lines[row] =
          windows.down.holds(y) ? windows.x.address({strip.image, windows.stored(y)}, 0, channel) : nullptr;
    }
    for (int across = 0; across < windows.across.taps; ++across) {
      const int64_t x = windows.across.position(strip.x, across);
      const int64_t offset = windows.stored(x) * windows.x.row_stride * size_of(windows.x.dtype);
      const std::byte* addresses[kStripRows];
#pragma unroll
      for (int row = 0; row < kStripRows; ++row)
        addresses[row] = lines[row] != nullptr && windows.across.holds(x) ? lines[row] + offset : nullptr;
      visit(down, across, addresses);
    }
  }
}

__global__ void __launch_bounds__(kThreads) depthwise_singly(const __grid_constant__ DepthwiseParams params) {
  const ConvProblem& problem = params.problem;
  const Windows& windows = problem.windows;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (auto block = static_cast<int>(blockIdx.x); block < params.blocks;
       block += static_cast<int>(gridDim.x)) {
    const auto [slow, fast] = params.fastest.divide(block * kThreads + static_cast<int>(threadIdx.x));
    const int filter = params.channels_first ? slow : fast;
    const int index = params.channels_first ? fast : slow;
    if (index >= params.strips || filter >= windows.groups * problem.filters) continue;
    const Windows::Place strip = strip_at(params, index);
    float sums[kStripRows] = {};
    for_each_tap(windows, strip, params.filters.divide(filter).quotient,
                 [&](int down, int across, const auto& addresses) {
                   const float weight = problem.weight.load({filter, down}, across, 0);
                   uint32_t bits[kStripRows];
#pragma unroll
                   for (int row = 0; row < kStripRows; ++row)
                     bits[row] = addresses[row] != nullptr ? load_bits(addresses[row], windows.x.dtype) : 0;
#pragma unroll
                   for (int row = 0; row < kStripRows; ++row)
                     sums[row] = fmaf(widen(bits[row], windows.x.dtype), weight, sums[row]);
                 });
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      const BatchIndex line{strip.image, strip.y + row};
      if (line.inner < windows.down.output)
        problem.out.store(line, strip.x, filter,
                          problem.epilogue.apply<ptx::FastMath>(line, strip.x, filter, sums[row], 0));
    }
  }
}

template <Dtype kDtype>
RL_DEVICE void finish_run(const ConvProblem& problem, const Run& run, RunValues& values) {
  const auto add = [&](const Matrix& addend) {
    if (!addend.present()) return;
    RunValues terms;
    load_run(addend, run, terms);
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) values[i] += terms[i];
  };
  add(problem.epilogue.bias);
  visit_activation<ptx::FastMath>(problem.epilogue.activation, [&](auto function) {
#pragma unroll
    for (float& value : values) value = function(value);
  });
  add(problem.epilogue.residual);
  PackedRun<kDtype>::rounded(values).store(problem.out.address(run.batch, run.row, run.column));
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads)
    depthwise_in_runs(const __grid_constant__ DepthwiseParams params) {
  // Filters lie apart in memory, so a block turns its own round once.
  __shared__ __align__(16) float weights[kMostRunTaps][kBlockChannels];
  const ConvProblem& problem = params.problem;
  const Windows& windows = problem.windows;
  const auto thread = static_cast<int>(threadIdx.x);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (auto block = static_cast<int>(blockIdx.x); block < params.blocks;
       block += static_cast<int>(gridDim.x)) {
    const auto [of_strips, of_channels] = params.fastest.divide(block);
    const int first_channel = of_channels * kBlockChannels;
    __syncthreads();
    for (int i = thread; i < kBlockChannels * params.taps.divisor(); i += kThreads) {
      const auto [channel, tap] = params.taps.divide(i);
      const auto [down, across] = params.taps_across.divide(tap);
      if (first_channel + channel < windows.groups)
        weights[tap][channel] = problem.weight.load({first_channel + channel, down}, across, 0);
    }
    __syncthreads();

    const int in_block = thread % kBlockRuns * kRunValues;
    const int channel = first_channel + in_block;
    const int index = of_strips * kBlockStrips + thread / kBlockRuns;
    if (index >= params.strips || channel >= windows.groups) continue;
    const Windows::Place strip = strip_at(params, index);
    RunValues sums[kStripRows] = {};
    for_each_tap(windows, strip, channel, [&](int down, int across, const auto& addresses) {
      const float* own = &weights[down * params.taps_across.divisor() + across][in_block];
      const auto factors = PackedRun<Dtype::kFloat32>::at(reinterpret_cast<const std::byte*>(own));
#pragma unroll
      for (int row = 0; row < kStripRows; ++row) {
        const auto run = PackedRun<kDtype>::at(addresses[row], addresses[row] != nullptr);
#pragma unroll
        for (int i = 0; i < kRunValues; ++i) sums[row][i] = fmaf(run[i], factors[i], sums[row][i]);
      }
    });
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      if (strip.y + row < windows.down.output)
        finish_run<kDtype>(problem, {{strip.image, strip.y + row}, strip.x, channel, kRunValues}, sums[row]);
    }
  }
}

auto runs_kernel(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return &depthwise_in_runs<Dtype::kFloat32>;
  return dtype == Dtype::kFloat16 ? &depthwise_in_runs<Dtype::kFloat16>
                                  : &depthwise_in_runs<Dtype::kBfloat16>;
}

}  // namespace

void launch_depthwise(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  const Windows& windows = problem.windows;
  const auto divisor = [](int64_t size) { return FastDivisor(static_cast<int>(size)); };
  const int64_t strips_down = ceil_div(windows.down.output, kStripRows);
  const auto strips = static_cast<int>(windows.images * strips_down * windows.across.output);
  const auto channels = static_cast<int>(windows.groups * problem.filters);
  const bool in_runs = has_runs_of_channels(problem);
  const bool channels_first = !in_runs && problem.out.column_stride != 1;
  const int fastest = in_runs ? ceil_div(channels, kBlockChannels) : (channels_first ? strips : channels);
  const DepthwiseParams params{
      problem,
      divisor(windows.across.output),
      divisor(strips_down),
      divisor(windows.taps()),
      divisor(windows.across.taps),
      divisor(problem.filters),
      divisor(fastest),
      channels_first,
      strips,
      in_runs ? fastest * ceil_div(strips, kBlockStrips) : ceil_div(strips * channels, kThreads)};
  launch(queue, reinterpret_cast<const void*>(in_runs ? runs_kernel(windows.x.dtype) : &depthwise_singly),
         {looping_grid(params.blocks, queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
