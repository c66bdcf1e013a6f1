// Chooses how a GPU runs attention.
#pragma once

#include <span>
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

enum class AttentionPath : uint8_t { kHopper, kPortable, kFp8Cache };

inline std::span<const AttentionTile> tiles_of(AttentionPath path) {
  if (path == AttentionPath::kHopper) return kAttentionTiles;
  if (path == AttentionPath::kPortable) return kPortableAttentionTiles;
  return kFp8CacheTiles;
}

struct GpuAttentionPlan {
  static constexpr int kFallback = -1;

  int tile = kFallback;  // Index into the path's tiles.
  AttentionPath path = AttentionPath::kHopper;
  int sm_limit = 0;
  int blocks = 0;  // The most blocks that run at once.
  AttentionTiling tiling{};
  // For each of q, k and v, whether it is replaced by a copy that TMA can read. The copies lie first in the
  // workspace.
  std::array<bool, 3> repacks{};
  Merge merge = Merge::kNone;
  int mask_rows = 0;  // The rows of the mask that are summarised. Their summaries follow the copies.
  size_t workspace_bytes = 0;

  const AttentionTile& compiled() const { return tiles_of(path)[tile]; }
};

// Whether a sequence's later tiles see ever more keys, as under a causal mask.
inline bool has_growing_tiles(const AttentionProblem& problem) {
  return !problem.packed() && problem.right < problem.keys && problem.left >= problem.keys;
}

// The sizes of a mask's first three axes, with 1 where it is broadcast.
struct MaskSizes {
  int batches;
  int heads;
  int queries;

  explicit MaskSizes(const AttentionProblem& problem)
      : batches(problem.mask.batch_strides.outer != 0 ? problem.sequences : 1),
        heads(problem.mask.batch_strides.inner != 0 ? problem.heads : 1),
        queries(problem.mask.row_stride != 0 ? problem.queries : 1) {}
};

// The summaries are followed by a word that says whether any result needs repair.
inline size_t mask_workspace_bytes(int rows) {
  return round_up((rows + 1) * sizeof(MaskRow), kWorkspaceAlignment);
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

inline int64_t part_count(const AttentionProblem& problem, const AttentionTiling& tiling) {
  return int64_t{AttentionScheduler(problem, tiling).split_rows(problem)} * tiling.splits;
}

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const Gpu& gpu, const Options& options);

// For a problem whose q and k are in FP8.
bool gpu_fuses(const AttentionProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_attention_kernels(const AttentionProblem& problem, const Gpu& gpu,
                                                  const Options& options);

}  // namespace ridgeline
