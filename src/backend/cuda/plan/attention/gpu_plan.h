// Chooses how a GPU runs attention.
#pragma once

#include <vector>

#include "backend/cuda/plan/attention/portable_tiles.h"
#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "problem/attention/problem.h"

namespace ridgeline {

// How the partial results of a tile's KV splits are merged. With kByKernel a second kernel reads them from
// the workspace, and can also store to any strides.
enum class Merge : uint8_t { kNone, kInCluster, kByKernel };

struct GpuAttentionPlan {
  static constexpr int kFallback = -1;

  int tile = kFallback;  // Index into kAttentionTiles, or kPortableAttentionTiles.
  bool portable = false;
  int sm_limit = 0;
  int blocks = 0;  // The most blocks that run at once.
  AttentionTiling tiling{};
  // For each of q, k and v, whether it is replaced by a copy that TMA can read. The copies lie first in the
  // workspace.
  std::array<bool, 3> repacks{};
  Merge merge = Merge::kNone;
  size_t workspace_bytes = 0;

  const AttentionTile& compiled() const {
    return portable ? kPortableAttentionTiles[tile] : kAttentionTiles[tile];
  }
};

// Whether a sequence's later tiles see ever more keys, as under a causal mask.
inline bool has_growing_tiles(const AttentionProblem& problem) {
  return !problem.packed() && problem.right < problem.keys && problem.left >= problem.keys;
}

// Returns the most rows that any tile uses.
inline int most_rows(const AttentionProblem& problem, const AttentionTiling& tiling) {
  return smaller(problem.queries, tiling.queries()) * tiling.packed_heads;
}

// One of q, k and v, and the layout of its repacked copy.
struct AttentionOperand {
  Matrix AttentionProblem::* matrix;
  int rows;
  int columns;
  BatchIndex batch_sizes;

  Repacked copy_in(const AttentionProblem& problem) const;
};
std::array<AttentionOperand, 3> operands_of(const AttentionProblem& problem);

inline int64_t part_count(const AttentionProblem& problem, int splits) {
  return int64_t{problem.batches()} * problem.heads * problem.queries * splits;
}

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_attention_kernels(const AttentionProblem& problem, const Gpu& gpu,
                                                  const Options& options);

}  // namespace ridgeline
