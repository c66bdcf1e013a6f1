// The rows and columns of an attention tile that a thread holds. wgmma and mma.sync have the same layout.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {

// A thread's position in its tile.
struct ThreadPlace {
  int consumer;
  int warp_row;  // The first of its warp's sixteen rows.
  int lane;

  // Returns a copy that the compiler cannot see through. Code that seldom runs uses it, so that its values
  // are not hoisted out of the mainloop and kept in registers. The whole warp must call this.
  RL_DEVICE ThreadPlace anew() const { return {consumer, warp_row, static_cast<int>(ptx::keep(lane))}; }

  RL_DEVICE int row(int h) const { return warp_row + lane / 4 + 8 * h; }
  RL_DEVICE int first_column() const { return lane % 4 * 2; }
};

// These give the row (0 or 1) and the column offset of element i of a thread's Scores or Accumulators.
RL_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
RL_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

}  // namespace ridgeline::gpu
