// A row of the table of portable tiles, as compile-time constants, and where its stages hold their values.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/sm80/gemm/params.h"

namespace ridgeline::gpu::portable {

inline constexpr int kUnitBytes = 16;
inline constexpr int kStepBytes = 32;  // Of K, in one mma.

// The offset of a unit in rows of kRowBytes. One unit of eight neighbouring rows meets all banks.
template <int kRowBytes>
RL_DEVICE uint32_t swizzled(int row, int unit) {
  constexpr int kUnits = smaller(kRowBytes / kUnitBytes, 8);
  return row * kRowBytes + (unit ^ (row * kUnits / 8 & (kUnits - 1))) * kUnitBytes;
}

template <int kTile, Dtype kValueType, LoadKind kFeedKind>
struct GemmTraits {
  static constexpr Dtype kDtype = kValueType;
  static constexpr LoadKind kLoadKind = kFeedKind;
  static constexpr int kRows = kPortableTiles[kTile].rows;
  static constexpr int kColumns = kPortableTiles[kTile].columns;
  static constexpr int kThreads = kPortableTiles[kTile].threads();
  static constexpr int kBlocksPerSm = kPortableTiles[kTile].blocks_per_sm;
  static constexpr int kStages = kPortableTiles[kTile].stages;
  static constexpr int kTableRuns = kPortableTiles[kTile].table_runs;
  static constexpr int kWarpsAcross = kPortableTiles[kTile].warps_across;
  static constexpr int kWarpRows = kRows / kPortableTiles[kTile].warps_down;
  static constexpr int kWarpColumns = kColumns / kWarpsAcross;

  static constexpr int kValuesInByte = kLoadKind == LoadKind::kFp4B ? 2 : 1;
  static constexpr int kDepthBytes = kPortableTiles[kTile].depth_bytes;
  static constexpr int kDepth = kDepthBytes / size_of(kDtype);
  static constexpr int kSteps = kDepthBytes / kStepBytes;
  static constexpr int kBDepthBytes = kLoadKind >= LoadKind::kFp8B ? kDepth / kValuesInByte : kDepthBytes;
  static constexpr int kBOffset = kRows * kDepthBytes;
  static constexpr int kStageBytes = kPortableTiles[kTile].stage_bytes(kBDepthBytes);
  static_assert(kPortableTiles[kTile].shared_bytes(kBDepthBytes) <= kPortableSharedBytes);

  // A warp's share, in mma's pieces of 16 rows and 8 columns.
  static constexpr int kH = kWarpRows / 16;
  static constexpr int kW = kWarpColumns / 8;
  using Accumulators = float[kH][kW][4];

  RL_DEVICE static int warp_row() { return static_cast<int>(threadIdx.x / 32 / kWarpsAcross) * kWarpRows; }
  RL_DEVICE static int warp_column() {
    return static_cast<int>(threadIdx.x / 32 % kWarpsAcross) * kWarpColumns;
  }
  RL_DEVICE static uint32_t first_stage() { return ptx::shared_address(ptx::dynamic_shared_memory()); }
};

// The row of A that stands in a tile's row. Past the valid ones it is the last again, whose sums are dropped.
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
