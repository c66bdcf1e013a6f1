// Epilogue subtiles: a warp writes its part of a tile in subtiles of 16 rows by up to 64 columns, numbered
// row block by row block.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/plan/gemm/scheduler.h"
#include "backend/cuda/sm90/gemm/traits.cuh"

namespace ridgeline::gpu {

// Where a subtile lies in the result, and how much of it is inside, which may be none.
struct SubtilePlace {
  int row;
  int column;
  int rows;
  int columns;

  RL_DEVICE bool inside() const { return rows > 0 && columns > 0; }
};

template <class Traits>
struct Subtiles {
  static constexpr int kPerBlock = ceil_div(Traits::kColumns, kSubtileColumns);
  static constexpr int kCount = Traits::kRowBlocks * kPerBlock;
  static_assert(kCount <= kMostDeferredStores);
  static constexpr int kWidth = Traits::kColumns < kSubtileColumns ? Traits::kColumns : kSubtileColumns;
  // A thread's values of a subtile, in the order of wgmma's accumulators.
  using Values = float[kWidth / 2];

  RL_DEVICE static constexpr int first_column(int subtile) { return subtile % kPerBlock * kSubtileColumns; }
  RL_DEVICE static constexpr int width(int subtile) {
    return Traits::kColumns - first_column(subtile) < kWidth ? Traits::kColumns - first_column(subtile)
                                                             : kWidth;
  }

  RL_DEVICE static SubtilePlace place(const WorkItem& work, const ConsumerWarp& warp, int subtile) {
    const int row = warp.row + subtile / kPerBlock * kMmaRows;
    return {work.row + row, work.column + first_column(subtile), min(kWarpRows, work.valid_rows - row),
            min(kWidth, work.valid_columns - first_column(subtile))};
  }

  // Calls use(i, value) with the accumulators that lie kShift columns right of the subtile. Registers cannot
  // be indexed, so a subtile known only at run time is found by bisection.
  template <int kShift, int kFirst = 0, int kEnd = kCount, class Use>
  RL_DEVICE static void visit(const typename Traits::Accumulators& acc, int subtile, Use&& use) {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kFirst < kMiddle) {
      if (subtile < kMiddle) {
        visit<kShift, kFirst, kMiddle>(acc, subtile, use);
      } else {
        visit<kShift, kMiddle, kEnd>(acc, subtile, use);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const int index = (first_column(kFirst) + kShift) / 2 + i;
        if (index < Traits::kColumns / 2) use(i, ptx::opaque_copy(acc[kFirst / kPerBlock][index]));
      }
    }
  }
};

}  // namespace ridgeline::gpu
