// A portable GEMM tile as compile-time constants, and the layout of its stages.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/plan/gemm/portable_tile.h"
#include "backend/cuda/sm80/gemm/params.h"

namespace ridgeline::gpu::portable {

inline constexpr int kUnitBytes = 16;
inline constexpr int kStepBytes = 32;  // The bytes of K in one mma.

// The swizzled offset of a 16-byte unit in rows of kRowBytes. The same unit of eight neighbouring rows covers
// all banks.
template <int kRowBytes>
RL_DEVICE uint32_t swizzled(int row, int unit) {
  constexpr int kUnits = smaller(kRowBytes / kUnitBytes, 8);
  return row * kRowBytes + (unit ^ (row * kUnits / 8 & (kUnits - 1))) * kUnitBytes;
}

template <class TileTag, Dtype kValueType, LoadKind kKind>
struct GemmTraits {
  static constexpr Dtype kDtype = kValueType;
  static constexpr LoadKind kLoadKind = kKind;
  static constexpr int kRows = TileTag::kTile.rows;
  static constexpr int kColumns = TileTag::kTile.columns;
  static constexpr int kThreads = TileTag::kTile.threads();
  static constexpr int kBlocksPerSm = TileTag::kTile.blocks_per_sm;
  static constexpr int kStages = TileTag::kTile.stages;
  static constexpr int kTableBlocks = TileTag::kTile.table_blocks;
  static constexpr int kWarpsN = TileTag::kTile.warps_n;
  static constexpr int kWarpRows = kRows / TileTag::kTile.warps_m;
  static constexpr int kWarpColumns = kColumns / kWarpsN;

  static constexpr int kValuesInByte = kLoadKind == LoadKind::kFp4B || kLoadKind == LoadKind::kInt4B ? 2 : 1;
  static constexpr bool kIntegers = kLoadKind >= LoadKind::kInt8B;
  static constexpr int kAStageKBytes = TileTag::kTile.stage_k_bytes;
  static constexpr int kStageK = kAStageKBytes / size_of(kDtype);
  static constexpr int kSteps = kAStageKBytes / kStepBytes;
  static constexpr int kBStageKBytes = kLoadKind >= LoadKind::kFp8B ? kStageK / kValuesInByte : kAStageKBytes;
  static constexpr int kBOffset = kRows * kAStageKBytes;
  static constexpr int kStageBytes = TileTag::kTile.stage_bytes(kBStageKBytes);
  static_assert(TileTag::kTile.shared_bytes(kBStageKBytes, kIntegers) <= kPortableSharedBytes);

  // A warp's part of the tile, in mmas of 16 rows and 8 columns.
  static constexpr int kMmasM = kWarpRows / 16;
  static constexpr int kMmasN = kWarpColumns / 8;
  using Accumulators = float[kMmasM][kMmasN][4];

  RL_DEVICE static int warp_row() { return static_cast<int>(threadIdx.x / 32 / kWarpsN) * kWarpRows; }
  RL_DEVICE static int warp_column() { return static_cast<int>(threadIdx.x / 32 % kWarpsN) * kWarpColumns; }
  RL_DEVICE static uint32_t first_stage() { return ptx::shared_address(ptx::dynamic_shared_memory()); }
};

// The row of A that a tile's row comes from. Rows past the edge repeat the last valid one, and are never
// stored.
RL_DEVICE int a_row_of(const GemmProblem& problem, const WorkItem& work, int in_tile) {
  return static_cast<int>(problem.groups.source_of(work.row + min(in_tile, work.valid_rows - 1)));
}

// A gated tile's columns are eight of the gate's, then the same eight of the up half's, and so on.
struct BColumn {
  const Operand& operand;
  int index;

  RL_DEVICE BColumn(const GemmProblem& problem, const WorkItem& work, int in_tile)
      : operand(problem.gated() && in_tile / 8 % 2 != 0 ? problem.b_up : problem.b),
        index(work.column + (problem.gated() ? in_tile / 16 * 8 + in_tile % 8 : in_tile)) {}

  RL_DEVICE int clamped(const GemmProblem& problem) const {
    return min(index, static_cast<int>(problem.n) - 1);
  }
};

}  // namespace ridgeline::gpu::portable
