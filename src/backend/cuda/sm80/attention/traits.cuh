// One row of kPortableAttentionTiles as compile-time constants, and the addresses of Q, K and V in shared
// memory.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/plan/attention/portable_tiles.h"

namespace ridgeline::gpu::portable {

template <int kTile, Dtype kValueType>
struct AttentionTraits {
  static constexpr Dtype kDtype = kValueType;
  static constexpr int kHeadDim = kPortableAttentionTiles[kTile].head_dim;
  static constexpr int kHeadDimV = kPortableAttentionTiles[kTile].head_dim_v;
  static constexpr int kRows = kPortableAttentionTiles[kTile].rows();
  static constexpr int kKeys = kPortableAttentionTiles[kTile].keys;
  static constexpr int kBands = kPortableAttentionTiles[kTile].consumers;
  static constexpr int kBlocksPerSm = kPortableAttentionTiles[kTile].blocks_per_sm;
  static constexpr bool kMayAdjustScores = true;
  static constexpr bool kTakesMask = kPortableAttentionTiles[kTile].takes_mask;
  static constexpr int kPartQuads = kPortableAttentionTiles[kTile].part_quads();
  static constexpr int kPitch = padded_row_bytes(kHeadDim);
  static constexpr int kValuePitch = padded_row_bytes(kHeadDimV);
  static_assert(portable_shared_bytes(kPortableAttentionTiles[kTile]) <= kPortableSharedBytes);

  // These hold one band of sixteen rows, in the same layout as wgmma's accumulators.
  using Scores = float[kKeys / 2];
  using Accumulators = float[kHeadDimV / 2];

  RL_DEVICE static uint32_t queries() { return ptx::shared_address(ptx::dynamic_shared_memory()); }
  RL_DEVICE static uint32_t keys() { return queries() + kRows * kPitch; }
  RL_DEVICE static uint32_t values() { return keys() + kKeys * kPitch; }
  RL_DEVICE static int first_row(int band) {
    return (static_cast<int>(threadIdx.x / 32) * kBands + band) * 16;
  }
};

}  // namespace ridgeline::gpu::portable
