// The compiled tiles of the portable product. This table drives compilation, selection and the tests.
#pragma once

#include <array>

#include "backend/cuda/plan/gpu.h"
#include "core/arithmetic.h"

namespace ridgeline {

// In values along K: the shortest and the longest run whose sums a scaled tile multiplies by one scale.
inline constexpr int kShortestScaledRun = 16;
inline constexpr int kLongestScaledRun = 64;

struct PortableTile {
  int rows;
  int columns;
  int warps_down;
  int warps_across;
  int depth_bytes;  // Of each of A's rows in a stage.
  int stages;
  int blocks_per_sm;  // As far as registers go.
  double share;       // Of the rate of mma.sync, with that many blocks.
  // A scaled tile holds the scales of so many runs at a time. It can also widen FP8 and FP4 in registers.
  int table_runs = 0;

  constexpr bool scaled() const { return table_runs > 0; }
  constexpr int threads() const { return 32 * warps_down * warps_across; }
  constexpr int stage_bytes(int b_depth_bytes) const { return rows * depth_bytes + columns * b_depth_bytes; }
  constexpr int shared_bytes(int b_depth_bytes) const {
    return stages * stage_bytes(b_depth_bytes) + table_runs * (rows + columns) * int{sizeof(float)};
  }
};

// Rows, columns, warps down and across, depth in bytes, stages, blocks, share, runs of scales.
inline constexpr std::array kPortableTiles = {
    PortableTile{128, 256, 2, 4, 128, 2, 1, 0.85},    //
    PortableTile{128, 128, 2, 2, 64, 3, 2, 0.78},     //
    PortableTile{64, 64, 2, 2, 128, 3, 4, 0.52},      //
    PortableTile{16, 64, 1, 4, 128, 4, 4, 0.27},      //
    PortableTile{64, 128, 1, 4, 128, 3, 2, 0.4, 16},  //
    PortableTile{16, 64, 1, 4, 256, 3, 4, 0.12, 32},  //
};

inline constexpr int kPortableTileCount = static_cast<int>(kPortableTiles.size());

}  // namespace ridgeline
