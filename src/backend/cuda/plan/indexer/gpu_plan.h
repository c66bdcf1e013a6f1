// Chooses how a GPU computes the indexer's logits.
#pragma once

#include <vector>

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "problem/indexer/problem.h"

namespace ridgeline {

// A consumer multiplies blocks of kMmaRows keys by this many heads, of as many queries as that makes.
inline constexpr int kIndexerColumns = 128;

// A block's consumers have different queries, and share its keys. With few queries it has only one, and two
// such blocks run on an SM.
struct IndexerTile {
  int consumers;
  int heads;     // A query's heads are padded to 32 or 64.
  int head_dim;  // 32, 64 or 128.

  constexpr int queries() const { return consumers * kIndexerColumns / heads; }
  constexpr int blocks_per_sm() const { return consumers == 1 ? 2 : 1; }
  // Two more warps load, and fill the columns that are in no range.
  constexpr int threads() const { return consumers * kWarpgroupSize + 2 * kWarpSize; }

  // Shared memory holds the stages of Q, of K and of K's scales, and then the barriers of Q and K.
  static constexpr int kQueryStages = 2;
  static constexpr int kKeyStages = 9;
  static constexpr int kKeyBytes = kMmaRows * kStageKBytes;
  static constexpr int kScaleBytes = kMmaRows * 4;
  constexpr int query_bytes() const { return consumers * kIndexerColumns * kStageKBytes; }
  constexpr int key_offset() const { return kQueryStages * query_bytes(); }
  constexpr int scale_offset() const { return key_offset() + kKeyStages * kKeyBytes; }
  constexpr int barrier_offset() const { return scale_offset() + kKeyStages * kScaleBytes; }
  constexpr int shared_bytes() const { return barrier_offset() + (kQueryStages + kKeyStages) * 16; }
};

struct GpuIndexerPlan {
  int sm_limit = 0;
  IndexerTile tile{};  // It has no consumers if the fallback kernel runs.
  int splits = 1;      // The keys of a tile of queries are divided among this many steps.
};

GpuIndexerPlan plan_gpu_indexer(const IndexerProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_indexer_kernels(const IndexerProblem& problem, const Gpu& gpu,
                                                const Options& options);

}  // namespace ridgeline
