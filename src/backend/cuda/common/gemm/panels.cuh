// The parts of a GEMM on CUDA cores, which multiplies panels of fp32 in shared memory.
#pragma once

#include "core/matrix.h"

namespace ridgeline::gpu::panels {

// A block has 64 x 64 accumulators and a thread 4 x 4. Each adds in order of K, so a row's bits depend on no
// other row.
constexpr int kSide = 64;
constexpr int kDepth = 32;
constexpr int kPerThread = 4;
constexpr int kThreadsPerSide = kSide / kPerThread;
constexpr int kThreads = kThreadsPerSide * kThreadsPerSide;
constexpr int kBlocksPerSm = 2;
constexpr int kLoadsPerThread = kSide * kDepth / kThreads;

// The padding spreads a column over the banks and keeps rows aligned for vector loads.
using Panel = float[kDepth][kSide + 4];

// Where each of a thread's loads falls in a panel. Neighbouring threads follow the operand's fast axis.
struct PanelShare {
  int row;
  int k;
  int row_step;
  int k_step;
};

RL_DEVICE PanelShare share_of(const Matrix& operand) {
  const auto thread = static_cast<int>(threadIdx.x);
  if (operand.row_stride == 1) return {thread % kSide, thread / kSide, 0, kThreads / kSide};
  return {thread / kDepth, thread % kDepth, kThreads / kDepth, 0};
}

RL_DEVICE void publish(const PanelShare& share, const uint32_t (&bits)[kLoadsPerThread], Dtype dtype,
                       Panel& panel) {
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    panel[share.k + i * share.k_step][share.row + i * share.row_step] = upcast(bits[i], dtype);
  }
}

RL_DEVICE void multiply(const Panel& a, const Panel& b, int row, int column,
                        float (&acc)[kPerThread][kPerThread]) {
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int i = 0; i < kPerThread * kPerThread; ++i) {
      float& sum = acc[i / kPerThread][i % kPerThread];
      sum = fmaf(a[k][row + i / kPerThread], b[k][column + i % kPerThread], sum);
    }
  }
}

}  // namespace ridgeline::gpu::panels
