// The indexer kernel's parameters, pipelines and work items.
#pragma once

#include <cuda.h>

#include "backend/cuda/plan/indexer/gpu_plan.h"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

struct IndexerParams {
  CUtensorMap query_map;
  CUtensorMap key_map;
  IndexerProblem problem;
  FastDivisor tiles;  // Of queries, in one sequence.
  FastDivisor splits;
  int steps;
  int column_step;  // Of the result, in bytes.
};

template <int kConsumerCount, int kPaddedHeads, int kPaddedHeadDim>
struct IndexerTraits {
  static constexpr IndexerTile kTile{kConsumerCount, kPaddedHeads, kPaddedHeadDim};
  static constexpr int kConsumerWarps = kConsumerCount * kWarpgroupSize / kWarpSize;
  static constexpr int kHeads = kPaddedHeads;
  static constexpr int kHeadDim = kPaddedHeadDim;
  static constexpr int kQueries = kTile.queries();
  static constexpr int kThreads = kTile.threads();
  static constexpr int kBlocksPerSm = kTile.blocks_per_sm();
  static_assert(kTile.shared_bytes() <= (kBlocksPerSm == 1 ? kHopperSharedBytes : kHalfSharedBytes));

  RL_DEVICE static Pipeline query_pipeline() {
    constexpr FastDivisor kStages(IndexerTile::kQueryStages);
    return {ptx::dynamic_shared_memory(), kQueryBytes, barriers(), kStages};
  }
  RL_DEVICE static Pipeline key_pipeline() {
    constexpr FastDivisor kStages(IndexerTile::kKeyStages);
    return {ptx::dynamic_shared_memory() + kKeyOffset, IndexerTile::kKeyBytes,
            barriers() + 2 * IndexerTile::kQueryStages, kStages};
  }
  RL_DEVICE static float* scales(int stage) {
    return reinterpret_cast<float*>(ptx::dynamic_shared_memory() + kScaleOffset) + stage * kMmaRows;
  }

 private:
  static constexpr int kQueryBytes = kTile.query_bytes();
  static constexpr int kKeyOffset = kTile.key_offset();
  static constexpr int kScaleOffset = kTile.scale_offset();
  static constexpr int kBarrierOffset = kTile.barrier_offset();

  RL_DEVICE static Barrier* barriers() {
    return reinterpret_cast<Barrier*>(ptx::dynamic_shared_memory() + kBarrierOffset);
  }
};

// A tile of queries, and its split of the blocks of keys that any of them has in range.
struct IndexerWork {
  int sequence;
  int first_query;
  int split;
  int block_begin;
  int block_end;
};

// Calls visit(work) for each of this block's steps. Every warp finds them for itself, and must call this
// whole. Late queries come first, since under a causal mask they have the most keys.
template <class Traits, class Visit>
RL_DEVICE void for_each_indexer_step(const IndexerParams& params, Visit&& visit) {
  const IndexerProblem& problem = params.problem;
#pragma unroll 1
  for (auto step = static_cast<int>(blockIdx.x); step < params.steps; step += static_cast<int>(gridDim.x)) {
    const auto [rest, split] = params.splits.divide(step);
    const auto [sequence, from_last] = params.tiles.divide(rest);
    const int first_query = (params.tiles.divisor() - 1 - from_last) * Traits::kQueries;
    const IndexerProblem::Range own = problem.range_of(
        sequence, min(first_query + min(ptx::lane_index(), Traits::kQueries - 1), problem.queries - 1));
    const bool has_keys = own.begin < own.end;
    const auto first =
        static_cast<int>(~__reduce_max_sync(~0U, has_keys ? ~static_cast<unsigned>(own.begin) : 1U << 31));
    const auto end = static_cast<int>(__reduce_max_sync(~0U, has_keys ? static_cast<unsigned>(own.end) : 0U));
    const auto [each, longer] = params.splits.divide(max(ceil_div(end, kMmaRows) - first / kMmaRows, 0));
    const int block_begin = first / kMmaRows + split * each + min(split, longer);
    visit(IndexerWork{sequence, first_query, split, block_begin,
                      block_begin + each + (split < longer ? 1 : 0)});
  }
}

}  // namespace ridgeline::gpu
