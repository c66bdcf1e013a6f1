// The portable GEMM's compiled tiles. This table drives compilation, selection and the tests. Kernels must
// not include it: cmake/GenerateTiles.cmake gives each a copy of its own row, so that a new row compiles only
// that tile.
#pragma once

#include <array>

#include "backend/cuda/plan/gemm/portable_tile.h"

namespace ridgeline {

// Rows, columns, warps along M and N, bytes of K in a stage, stages, blocks an SM, share of peak, scale
// blocks.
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
