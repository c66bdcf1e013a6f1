// A row of the tile table, as compile-time constants that device code can use.
#pragma once

#include "core/dtype.h"
#include "plan/gemm/tiles.h"

namespace ridgeline::gpu {

template <int kTile, Dtype kOperandType, Dtype kResultType>
struct GemmTraits {
  static constexpr Dtype kDtype = kOperandType;
  static constexpr Dtype kStoreType = kResultType;
  static constexpr int kRows = kTiles[kTile].rows;
  static constexpr int kColumns = kTiles[kTile].columns;
  static constexpr int kConsumers = kTiles[kTile].consumers;
  static constexpr int kWarpsPerTile = kTiles[kTile].consumers_per_tile() * kWarpgroupSize / kWarpSize;
  static constexpr int kConsumerRows = kTiles[kTile].consumer_rows();
  static constexpr int kConsumerWarps = kTiles[kTile].consumer_warps();
  static constexpr bool kPingPong = kTiles[kTile].ping_pong;
  static constexpr int kStoreSlots = kTiles[kTile].store_slots;
  static constexpr bool kHoldsLastRound = kTiles[kTile].holds_last_round();
  static constexpr int kStoreBoxColumns = kTiles[kTile].store_box_columns();
  static constexpr bool kAllowsGate = kTiles[kTile].allows_gate();
  static constexpr int kThreads = kTiles[kTile].threads();
  static constexpr int kBlocksPerSm = kTiles[kTile].light() ? 2 : 1;
  static constexpr bool kMovesRegisters = kTiles[kTile].moves_registers();
  static constexpr bool kScaled = kTiles[kTile].scaled();
  static constexpr int kPassColumns = kTiles[kTile].pass_columns();
  static constexpr int kScaleGroup = kTiles[kTile].scale_group();
  static constexpr bool kOverlapsPromotion = kTiles[kTile].overlaps_promotion();

  static constexpr bool kAllowsTmaStore = size_of(kStoreType) == 2;
  static constexpr bool kAllowsMnMajorA = size_of(kDtype) == 2;
  static constexpr bool kAllowsMnMajorB = kAllowsMnMajorA && kTiles[kTile].allows_mn_major_b(false);
  static constexpr int kStageDepth = kStageDepthBytes / size_of(kDtype);

  // An SM has 512 registers for each thread of a warpgroup, of which 504 can be shared out among three.
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  // One wgmma's worth of sums for each 64 of a consumer's rows.
  static constexpr int kRowBlocks = kConsumerRows / kMmaRows;
  using BlockSums = float[kColumns / 2];
  using Sums = BlockSums[kRowBlocks];
};

// Where a consumer warp stands in its block and in its tile.
struct ConsumerWarp {
  int index;
  int lane;
  int consumer_row;  // The first row of its warpgroup.
  int row;           // The first of its own 16 rows in the first row block.
};

inline constexpr int kMostChores = 8;  // Of an epilogue, in one mainloop.

}  // namespace ridgeline::gpu
