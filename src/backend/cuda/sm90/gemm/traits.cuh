// A row of the tile table, as compile-time constants that device code can use.
#pragma once

#include "backend/cuda/plan/gemm/tiles.h"
#include "core/dtype.h"

namespace ridgeline::gpu {

// What the skeleton needs of every family.
template <int kTile>
struct BlockTraits {
  static constexpr int kRows = kTiles[kTile].rows;
  static constexpr int kColumns = kTiles[kTile].columns;
  static constexpr int kConsumers = kTiles[kTile].consumers;
  static constexpr int kConsumerWarps = kTiles[kTile].consumer_warps();
  static constexpr bool kMulticasts = !kTiles[kTile].swapped();
  static constexpr bool kLoadsBToRegisters = kTiles[kTile].swapped();
  static constexpr bool kGrouped = kTiles[kTile].grouped();
  static constexpr bool kPingPong = kTiles[kTile].ping_pong;
  static constexpr bool kAllowsGate = kTiles[kTile].allows_gate();
  static constexpr bool kAllowsSplit = kTiles[kTile].allows_split();
  static constexpr int kThreads = kTiles[kTile].threads();
  static constexpr int kBlocksPerSm = kTiles[kTile].light() ? 2 : 1;
  static constexpr bool kMovesRegisters = kTiles[kTile].moves_registers();

  static constexpr bool kShortOfRegisters = kTiles[kTile].short_of_registers();

  // An SM has 512 registers for each thread of a warpgroup. A launch gives every warpgroup the same multiple
  // of 8, and only those can be shared out again.
  static constexpr int kProducerRegisters = kConsumers > 2 ? 32 : 40;
  static constexpr int kConsumerRegisters =
      (512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;
};

template <int kTile, Dtype kOperandType, Dtype kResultType>
struct GemmTraits : BlockTraits<kTile> {
  static constexpr Dtype kDtype = kOperandType;
  static constexpr Dtype kStoreType = kResultType;
  static constexpr int kWarpsPerTile = kTiles[kTile].consumers_per_tile() * kWarpgroupSize / kWarpSize;
  static constexpr int kConsumerRows = kTiles[kTile].consumer_rows();
  static constexpr int kStoreSlots = kTiles[kTile].store_slots;
  static constexpr bool kHoldsLastRound = kTiles[kTile].holds_last_round();
  static constexpr int kStoreBoxColumns = kTiles[kTile].store_box_columns();
  static constexpr int kStoreRunColumns = kTiles[kTile].store_run_columns();
  static constexpr bool kScaled = kTiles[kTile].scaled();
  static constexpr int kPassColumns = kTiles[kTile].pass_columns();
  static constexpr int kScaleGroup = kTiles[kTile].scale_group();
  static constexpr bool kCopiesScaleUnits = kTiles[kTile].copies_scale_units();
  static constexpr bool kOverlapsPromotion = kTiles[kTile].overlaps_promotion();

  static constexpr bool kAllowsTmaStore = size_of(kStoreType) == 2;
  static constexpr bool kAllowsMnMajorA = size_of(kDtype) == 2 && !kTiles[kTile].grouped();
  static constexpr bool kAllowsMnMajorB = size_of(kDtype) == 2 && kTiles[kTile].allows_mn_major_b(false);

  // Of a stage, in the elements of each operand's tensor map.
  static constexpr int kStageK = kStageKBytes / size_of(kDtype);
  static constexpr int kBStageK = kStageK;
  static constexpr int kAAtoms = 1;
  static constexpr int kMnMajorRows = kMmaRows;  // In one box.

  // One wgmma's worth of sums for each 64 of a consumer's rows.
  static constexpr int kRowBlocks = kConsumerRows / kMmaRows;
  using BlockAccumulators = float[kTiles[kTile].columns / 2];
  using Accumulators = BlockAccumulators[kRowBlocks];
};

// Where a consumer warp stands in its block and in its tile.
struct ConsumerWarp {
  int index;
  int lane;
  int consumer_row;  // The first row of its warpgroup.
  int row;           // The first of its own 16 rows in the first row block.
};

inline constexpr int kMostDeferredStores = 8;  // Of an epilogue, in one mainloop.

}  // namespace ridgeline::gpu
