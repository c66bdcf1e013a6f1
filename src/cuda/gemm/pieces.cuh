// A warp's part of a tile leaves it in pieces of 16 rows by up to 64 columns, numbered row block by row
// block.
#pragma once

#include "cuda/gemm/traits.cuh"
#include "cuda/ptx/execution.cuh"
#include "plan/gemm/scheduler.h"

namespace ridgeline::gpu {

// Where a piece lies in the result, and how much of it is inside; possibly none.
struct PiecePlace {
  int row;
  int column;
  int rows;
  int columns;

  RL_DEVICE bool inside() const { return rows > 0 && columns > 0; }
};

template <class Traits>
struct Pieces {
  static constexpr int kPerBlock = ceil_div(Traits::kColumns, kPieceColumns);
  static constexpr int kCount = Traits::kRowBlocks * kPerBlock;
  static_assert(kCount <= kMostChores);
  static constexpr int kWidth = Traits::kColumns < kPieceColumns ? Traits::kColumns : kPieceColumns;
  // In the order of wgmma's accumulators.
  using Values = float[kWidth / 2];

  RL_DEVICE static constexpr int first_column(int piece) { return piece % kPerBlock * kPieceColumns; }
  RL_DEVICE static constexpr int width(int piece) {
    return Traits::kColumns - first_column(piece) < kWidth ? Traits::kColumns - first_column(piece) : kWidth;
  }

  RL_DEVICE static PiecePlace place(const WorkItem& work, const ConsumerWarp& warp, int piece) {
    const int row = warp.row + piece / kPerBlock * kMmaRows;
    return {work.row + row, work.column + first_column(piece), min(kWarpRows, work.valid_rows - row),
            min(kWidth, work.valid_columns - first_column(piece))};
  }

  // Calls use(i, sum) with the sums that lie kShift columns right of the piece. Registers cannot be indexed,
  // so a piece known only at run time is found by bisection.
  template <int kShift, int kFirst = 0, int kEnd = kCount, class Use>
  RL_DEVICE static void visit(const typename Traits::Sums& sums, int piece, Use&& use) {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kFirst < kMiddle) {
      if (piece < kMiddle) {
        visit<kShift, kFirst, kMiddle>(sums, piece, use);
      } else {
        visit<kShift, kMiddle, kEnd>(sums, piece, use);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const int index = (first_column(kFirst) + kShift) / 2 + i;
        if (index < Traits::kColumns / 2) use(i, ptx::opaque_copy(sums[kFirst / kPerBlock][index]));
      }
    }
  }
};

}  // namespace ridgeline::gpu
