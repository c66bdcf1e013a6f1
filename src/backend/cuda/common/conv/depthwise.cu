// Depthwise convolution in any layout. A thread computes a strip of one output channel.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;

struct DepthwiseParams {
  ConvProblem problem;
  Strips strips;
  FastDivisor filters;
  // The size of the work's fastest axis: the strips if `channels_first`, and otherwise the channels.
  FastDivisor fastest;
  bool channels_first;
  int blocks;
};

RL_DEVICE void accumulate(const ConvProblem& problem, PixelPlace strip, int channel, int filter,
                          float (&acc)[kStripRows]) {
  const Windows& windows = problem.windows;
  const Dtype dtype = windows.x.dtype;
  for (int along_h = 0; along_h < windows.along_h.filter_size; ++along_h) {
    const std::byte* lines[kStripRows];
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      const int64_t y = windows.along_h.position(strip.y + row, along_h);
      lines[row] = windows.along_h.holds(y) ? windows.x.address({strip.image, windows.stored(y)}, 0, channel)
                                            : nullptr;
    }
    for (int along_w = 0; along_w < windows.along_w.filter_size; ++along_w) {
      const int64_t x = windows.along_w.position(strip.x, along_w);
      const int64_t offset = windows.stored(x) * windows.x.row_stride * size_of(dtype);
      const float weight = problem.weight.load({filter, along_h}, along_w, 0);
      uint32_t bits[kStripRows];
#pragma unroll
      for (int row = 0; row < kStripRows; ++row)
        bits[row] =
            lines[row] != nullptr && windows.along_w.holds(x) ? load_bits(lines[row] + offset, dtype) : 0;
#pragma unroll
      for (int row = 0; row < kStripRows; ++row) acc[row] = fmaf(upcast(bits[row], dtype), weight, acc[row]);
    }
  }
}

__global__ void __launch_bounds__(kThreads) depthwise(const __grid_constant__ DepthwiseParams params) {
  const ConvProblem& problem = params.problem;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (auto block = static_cast<int>(blockIdx.x); block < params.blocks;
       block += static_cast<int>(gridDim.x)) {
    const auto [slow, fast] = params.fastest.divide(block * kThreads + static_cast<int>(threadIdx.x));
    const int filter = params.channels_first ? slow : fast;
    const int index = params.channels_first ? fast : slow;
    if (index >= params.strips.count() || filter >= problem.windows.groups * problem.filters) continue;
    const PixelPlace strip = params.strips.at(index);
    float acc[kStripRows] = {};
    accumulate(problem, strip, params.filters.divide(filter).quotient, filter, acc);
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      const BatchIndex line{strip.image, strip.y + row};
      if (line.inner < problem.windows.along_h.output)
        problem.out.store(line, strip.x, filter,
                          problem.epilogue.apply<ptx::FastMath>(line, strip.x, filter, acc[row], 0));
    }
  }
}

}  // namespace

void launch_depthwise(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  const Strips strips(problem.windows);
  const auto channels = static_cast<int>(problem.windows.groups * problem.filters);
  const bool channels_first = problem.out.column_stride != 1;
  const DepthwiseParams params{problem,
                               strips,
                               FastDivisor(static_cast<int>(problem.filters)),
                               FastDivisor(channels_first ? strips.count() : channels),
                               channels_first,
                               ceil_div(strips.count() * channels, kThreads)};
  launch(queue, reinterpret_cast<const void*>(&depthwise),
         {looping_grid(params.blocks, queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
