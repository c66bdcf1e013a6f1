// Chooses how a GPU runs attention.
#pragma once

#include <vector>

#include "plan/attention/tiles.h"
#include "plan/backend.h"
#include "plan/gemm/tma_layout.h"
#include "plan/gpu.h"

namespace ridgeline {

struct GpuAttentionPlan {
  static constexpr int kFallback = -1;

  int tile = kFallback;  // Index into kAttentionTiles.
  int sm_limit = 0;
  AttentionTiling tiling{};
  // Of q, k and v: whether a copy that TMA can read stands in for it. Those lie first in the workspace.
  std::array<bool, 3> repacks{};
  // The tiles leave fp32 sums and their totals in the workspace, and a second kernel merges and stores them.
  bool merges = false;
  size_t workspace_bytes = 0;
};

// One of q, k and v, and the copy that it would need.
struct AttentionOperand {
  Matrix AttentionProblem::* matrix;
  int rows;
  int columns;
  BatchIndex batch_sizes;

  Repacked copy_in(const AttentionProblem& problem) const;
};
std::array<AttentionOperand, 3> operands_of(const AttentionProblem& problem);

// Each has a row of the tile's value depth, and after all of those a SoftmaxTotal.
inline int64_t partial_rows(const AttentionProblem& problem, int splits) {
  return int64_t{problem.batches()} * problem.heads * problem.queries * splits;
}

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_attention_kernels(const AttentionProblem& problem, const Gpu& gpu,
                                                  const Options& options);

}  // namespace ridgeline
