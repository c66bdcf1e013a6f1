// A tile of the portable (mma.sync) GEMM, and what follows from its sizes.
#pragma once

#include "backend/cuda/plan/gpu.h"
#include "core/arithmetic.h"

namespace ridgeline {

// The shortest and the longest scale block, in values along K, whose accumulators a scaled tile multiplies by
// one scale.
inline constexpr int kMinScaleBlockK = 16;
inline constexpr int kMaxScaleBlockK = 64;

struct PortableTile {
  int rows;
  int columns;
  int warps_m;
  int warps_n;
  int stage_k_bytes;  // Of each of A's rows in a pipeline stage.
  int stages;
  int blocks_per_sm;  // The number that fit an SM's registers.
  double share;       // The fraction of mma.sync's peak rate that is reached with that many blocks.
  // A scaled tile holds the scales of this many scale blocks at a time. It can also upcast quantised weights
  // in registers.
  int table_blocks = 0;

  constexpr bool scaled() const { return table_blocks > 0; }
  constexpr int threads() const { return 32 * warps_m * warps_n; }
  constexpr int stage_bytes(int b_stage_k_bytes) const {
    return rows * stage_k_bytes + columns * b_stage_k_bytes;
  }
  constexpr int shared_bytes(int b_stage_k_bytes, bool has_zeros) const {
    return stages * stage_bytes(b_stage_k_bytes) +
           table_blocks * (rows + columns * (has_zeros ? 2 : 1)) * int{sizeof(float)};
  }
};

}  // namespace ridgeline
