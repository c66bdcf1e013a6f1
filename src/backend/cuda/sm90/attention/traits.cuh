// One row of kAttentionTiles as compile-time constants, and the pipelines in its shared memory.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/attention/thread_place.cuh"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

template <int kTile, Dtype kValueType, AttentionVariant kVariant>
struct AttentionTraits {
  static constexpr bool kWide = kAttentionTiles[kTile].wide();
  static constexpr bool kSharesValues = kVariant == AttentionVariant::kValuesInKeys;
  static constexpr bool kMayAdjustScores = kVariant != AttentionVariant::kPlain;
  static constexpr bool kFp8Scores = kAttentionTiles[kTile].kind == AttentionKind::kFp8Scores;
  static constexpr Dtype kKeyDtype = kFp8Scores ? Dtype::kFloat8E4m3 : kValueType;
  static constexpr Dtype kDtype = kValueType;
  static constexpr int kHeadDim = kAttentionTiles[kTile].key_columns();
  static constexpr int kHeadDimV = kAttentionTiles[kTile].head_dim_v;
  static constexpr int kRows = kAttentionTiles[kTile].rows();
  static constexpr int kKeys = kAttentionTiles[kTile].keys;
  static constexpr bool kHoldsQueries = kAttentionTiles[kTile].holds_queries;
  static constexpr bool kTakesMask = kAttentionTiles[kTile].takes_mask && kMayAdjustScores;
  static constexpr int kQueryAtomBytes = kRows * kStageKBytes;
  static constexpr int kKeyAtomBytes = kKeys * kStageKBytes;
  static constexpr int kPartQuads = kAttentionTiles[kTile].part_quads();
  static constexpr bool kHasReductionBuffer = kAttentionTiles[kTile].reduction_buffer_parts > 0;

  static constexpr Overlap kOverlap = kAttentionTiles[kTile].overlap;
  static constexpr int kConsumers = kAttentionTiles[kTile].consumers;
  static constexpr int kThreads = kAttentionTiles[kTile].threads();
  static constexpr int kBlocksPerSm = kAttentionTiles[kTile].blocks_per_sm;
  // Consumers take what the producers give up of the registers that the block was launched with.
  static constexpr int kLaunchRegisters = 65536 / kBlocksPerSm / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = kWide ? 56 : (kConsumers <= 2 ? 40 : 32);
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;

  // In wgmma's layout, [4j + 2h + c] is column 8j + 2 (lane % 4) + c of the thread's row h.
  using Scores = float[kKeys / 2];
  using Accumulators = float[kHeadDimV / 2];

  RL_DEVICE static Pipeline work_pipeline() {
    return pipeline<kAttentionWorkStages>(kWorkOffset, sizeof(AttentionWork), 0);
  }
  RL_DEVICE static Pipeline query_pipeline() {
    return pipeline<kQueryStages>(0, kQueryBytes, kAttentionWorkStages);
  }
  RL_DEVICE static Pipeline key_pipeline() {
    return pipeline<kKeyStages + (kSharesValues ? kValueStages : 0)>(kKeyOffset, kKeyBytes,
                                                                     kAttentionWorkStages + kQueryStages);
  }
  RL_DEVICE static Pipeline value_pipeline() {
    if constexpr (kSharesValues) return key_pipeline();
    return pipeline<kValueStages>(kValueOffset, kValueBytes,
                                  kAttentionWorkStages + kQueryStages + kKeyStages);
  }
  RL_DEVICE static const std::byte** row_table(bool of_values) {
    return reinterpret_cast<const std::byte**>(ptx::dynamic_shared_memory() + kTableOffset) +
           (of_values ? kKeys : 0);
  }

  RL_DEVICE static const float4* reduction_buffer() {
    return reinterpret_cast<const float4*>(ptx::dynamic_shared_memory() + kReductionBufferOffset);
  }
  // No tile has both of these, so they take the same barriers.
  RL_DEVICE static Pipeline probability_pipeline() {
    return pipeline<1>(kProbabilityOffset, 0,
                       kAttentionWorkStages + kQueryStages + kKeyStages + kValueStages);
  }
  RL_DEVICE static Barrier& reduction_buffer_barrier() { return probability_pipeline().full(0); }

 private:
  static constexpr int kKeyStages = kAttentionTiles[kTile].key_stages();
  static constexpr int kValueStages = kAttentionTiles[kTile].value_stages();
  static constexpr int kQueryStages = kAttentionTiles[kTile].query_stages;
  static constexpr int kQueryBytes = kAttentionTiles[kTile].query_bytes();
  static constexpr int kKeyBytes = kAttentionTiles[kTile].key_bytes();
  static constexpr int kValueBytes = kAttentionTiles[kTile].value_bytes();
  static constexpr int kKeyOffset = kAttentionTiles[kTile].layout().keys;
  static constexpr int kValueOffset = kAttentionTiles[kTile].layout().values;
  static constexpr int kTableOffset = kAttentionTiles[kTile].layout().row_tables;
  static constexpr int kReductionBufferOffset = kAttentionTiles[kTile].layout().reduction_buffer;
  static constexpr int kProbabilityOffset = kAttentionTiles[kTile].layout().probabilities;
  static constexpr int kWorkOffset = kAttentionTiles[kTile].layout().work;
  static constexpr int kBarrierOffset = kAttentionTiles[kTile].layout().barriers;
  static_assert(kAttentionTiles[kTile].layout().total <=
                (kBlocksPerSm == 1 ? kHopperSharedBytes : kHalfSharedBytes));

  template <int kCount>
  RL_DEVICE static Pipeline pipeline(int offset, int stage_bytes, int earlier_stages) {
    constexpr FastDivisor kDivisor(kCount);
    std::byte* shared = ptx::dynamic_shared_memory();
    return {shared + offset, stage_bytes,
            reinterpret_cast<Barrier*>(shared + kBarrierOffset) + 2 * earlier_stages, kDivisor};
  }
};

}  // namespace ridgeline::gpu
