// Applies the scales that cover all of K, once, to a consumer's finished accumulators.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"

namespace ridgeline::gpu {

// `chunk` has a float for each of the tile's rows, and then for each column.
template <class Traits>
RL_DEVICE void apply_end_scales(const ScaledGemmParams& params, const ConsumerWarp& warp, const float* chunk,
                                typename Traits::Accumulators& acc) {
  // Addresses that were worked out before the mainloop would have to be spilled during it.
  const uint32_t lane = ptx::keep(ptx::lane_index());
  const auto* columns = reinterpret_cast<const float2*>(chunk + Traits::kRows) + lane % 4;
  const float* rows = chunk + warp.row + lane / 4;
  float by_row[Traits::kRowBlocks][2];
#pragma unroll
  for (int i = 0; i < 2 * Traits::kRowBlocks; ++i)
    by_row[i / 2][i % 2] = params.end_scales.present[0] ? rows[i / 2 * kMmaRows + i % 2 * 8] : 1.0F;
#pragma unroll
  for (int i = 0; i < Traits::kColumns / 2; ++i) {
    const float2 pair = columns[i / 4 * 4];
#pragma unroll
    for (int block = 0; block < Traits::kRowBlocks; ++block) {
      const float scaled = acc[block][i] * (i % 2 == 0 ? pair.x : pair.y) * by_row[block][i / 2 % 2];
      acc[block][i] = ptx::opaque_copy(scaled);
    }
  }
}

}  // namespace ridgeline::gpu
