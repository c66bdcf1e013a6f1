// The lanes of a warp, as the threads that share a token in a Router.
#pragma once

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/plan/gemm/tile.h"
#include "problem/moe/route_problem.h"

namespace ridgeline::gpu {

struct WarpLanes {
  static constexpr int kCount = kWarpSize;
  RL_DEVICE static int index() { return ptx::lane_index(); }
  RL_DEVICE static void synchronise() { __syncwarp(); }
  RL_DEVICE static uint32_t maximum(uint32_t value) { return __reduce_max_sync(~0U, value); }
  RL_DEVICE static float sum(float value) {
    float values[] = {value};
    Team::add_among_lanes(values, kWarpSize);
    return values[0];
  }

  RL_DEVICE static void load_row(const Matrix& matrix, int64_t row, int count, uint32_t* bits) {
    constexpr int kInFlight = 4;
    visit_dtype(matrix.dtype, [&](auto dtype) {
#pragma unroll 1
      for (int first = index(); first < count; first += kInFlight * kCount) {
        uint32_t loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          loaded[i] = load_bits(matrix.address({}, row, min(first + i * kCount, count - 1)), dtype.kValue);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i * kCount < count)
            bits[first + i * kCount] = same_bits<uint32_t>(upcast(loaded[i], dtype.kValue));
        }
      }
    });
  }
};

}  // namespace ridgeline::gpu
