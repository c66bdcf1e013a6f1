// A Hopper GEMM tile as compile-time constants that device code can use.
#pragma once

#include "backend/cuda/plan/gemm/tile.h"
#include "core/dtype.h"

namespace ridgeline::gpu {

// What the skeleton needs of every family. TileTag::kTile is a copy of one row of the tile table.
template <class TileTag>
struct BlockTraits {
  static constexpr int kRows = TileTag::kTile.rows;
  static constexpr int kColumns = TileTag::kTile.columns;
  static constexpr int kConsumers = TileTag::kTile.consumers;
  static constexpr int kConsumerWarps = TileTag::kTile.consumer_warps();
  static constexpr bool kMulticasts = TileTag::kTile.multicasts();
  static constexpr bool kLoadsBToRegisters = TileTag::kTile.swapped();
  static constexpr bool kGrouped = TileTag::kTile.grouped();
  static constexpr bool kPingPong = TileTag::kTile.ping_pong;
  static constexpr bool kAllowsGate = TileTag::kTile.allows_gate();
  static constexpr bool kAllowsSplit = TileTag::kTile.allows_split();
  static constexpr int kThreads = TileTag::kTile.threads();
  static constexpr int kBlocksPerSm = TileTag::kTile.light() ? 2 : 1;
  static constexpr bool kMovesRegisters = TileTag::kTile.moves_registers();

  static constexpr bool kShortOfRegisters = TileTag::kTile.short_of_registers();

  // An SM has 512 registers for each thread of a warpgroup. A launch gives every warpgroup the same multiple
  // of 8, and only those can be shared out again.
  static constexpr int kBlockRegisters = 512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);
  // These are the counts for setmaxnreg, or 0 in a tile that does not use it.
  static constexpr int kProducerRegisters =
      !kMovesRegisters ? 0 : (TileTag::kTile.mixed() && kRows <= 128 ? 56 : (kConsumers > 2 ? 32 : 40));
  static constexpr int kConsumerRegisters =
      kMovesRegisters ? (kBlockRegisters - kProducerRegisters) / kConsumers / 8 * 8 : 0;
};

template <class TileTag, Dtype kOperandType, Dtype kResultType>
struct GemmTraits : BlockTraits<TileTag> {
  static constexpr Dtype kDtype = kOperandType;
  static constexpr Dtype kStoreType = kResultType;
  static constexpr int kWarpsPerTile = TileTag::kTile.consumers_per_tile() * kWarpgroupSize / kWarpSize;
  static constexpr int kConsumerRows = TileTag::kTile.consumer_rows();
  static constexpr int kStoreSlots = TileTag::kTile.store_slots;
  static constexpr bool kHoldsLastRound = TileTag::kTile.holds_last_round();
  static constexpr int kStoreBoxColumns = TileTag::kTile.store_box_columns();
  static constexpr int kWideStoreColumns = TileTag::kTile.wide_store_columns();
  static constexpr bool kScaled = TileTag::kTile.scaled();
  static constexpr bool kPromotes = TileTag::kTile.promotes();
  static constexpr int kPassColumns = TileTag::kTile.pass_columns();
  static constexpr int kScaleGroup = TileTag::kTile.scale_group();
  static constexpr bool kCopiesScaleUnits = TileTag::kTile.copies_scale_units();
  static constexpr bool kOverlapsPromotion = TileTag::kTile.overlaps_promotion();

  static constexpr bool kAllowsTmaStore = size_of(kStoreType) == 2;
  static constexpr bool kAllowsMnMajorA = size_of(kDtype) == 2 && !TileTag::kTile.grouped();
  static constexpr bool kAllowsMnMajorB = size_of(kDtype) == 2 && TileTag::kTile.allows_mn_major_b(false);

  // The K of a stage, in the elements of each operand's tensor map.
  static constexpr int kStageK = kStageKBytes / size_of(kDtype);
  static constexpr int kBStageK = kStageK;
  static constexpr int kBRowBytes = kStageKBytes;
  static constexpr int kAAtoms = 1;
  static constexpr int kMnMajorRows = kMmaRows;  // The rows in one box of an MN-major operand.

  // A consumer has one wgmma's accumulators for each 64 of its rows.
  static constexpr int kRowBlocks = kConsumerRows / kMmaRows;
  using BlockAccumulators = float[TileTag::kTile.columns / 2];
  using Accumulators = BlockAccumulators[kRowBlocks];
};

// Where a consumer warp stands in its block and in its tile.
struct ConsumerWarp {
  int index;
  int lane;
  int consumer_row;  // The first row of its warpgroup.
  int row;           // The first of its own 16 rows in the first row block.
};

inline constexpr int kMostDeferredStores = 8;  // The most that an epilogue runs during one mainloop.

}  // namespace ridgeline::gpu
