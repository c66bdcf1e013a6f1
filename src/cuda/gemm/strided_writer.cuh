// Writes a warp's results, and adds a residual, in any type, strides and alignment.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/traits.cuh"

namespace ridgeline::gpu {

// Turns 16 x 32 sums at a time through shared memory, so that a lane has a column and each store is a row.
// The loop over them is not unrolled: this code, with all its branches, exists once.
template <class Traits>
RL_DEVICE void write_strided(const GemmParams& params, const ConsumerWarp& warp, const WorkItem& work,
                             std::byte* slot, const typename Traits::Sums& sums) {
  constexpr int kChunks = ceil_div(Traits::kColumns, kWarpSize);
  constexpr int kRowsAtOnce = sizeof(sums) / sizeof(float) > 160 ? 4 : 8;  // As the registers allow.
  auto* scratch = reinterpret_cast<float*>(slot);
  const auto swizzled = [](int row, int column) { return row * kWarpSize + (column ^ (row % 4 * 8)); };
  const Matrix& out = params.out;
  const Matrix& residual = params.epilogue.residual;

#pragma unroll 1
  for (int chunk = 0; chunk < Traits::kRowBlocks * kChunks; ++chunk) {
    const int first_row = warp.row + chunk / kChunks * kMmaRows;
    const int first_column = chunk % kChunks * kWarpSize;
    if (first_row >= work.valid_rows || first_column >= work.valid_columns) continue;
    __syncwarp();
#pragma unroll
    for (int candidate = 0; candidate < Traits::kRowBlocks * kChunks; ++candidate) {
      if (candidate != chunk) continue;
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const int index = candidate % kChunks * 16 + i;
        if (index >= Traits::kColumns / 2) break;
        *reinterpret_cast<float2*>(
            &scratch[swizzled(warp.lane / 4 + i % 4 * 4, i / 4 * 8 + warp.lane % 4 * 2)]) = {
            sums[candidate / kChunks][index], sums[candidate / kChunks][index + 1]};
      }
    }
    __syncwarp();
    if (first_column + warp.lane >= work.valid_columns) continue;

    const int rows = min(kWarpRows, work.valid_rows - first_row);
    const int column = work.column + first_column + warp.lane;
    std::byte* destination = out.address(work.batch(), work.row + first_row, column);
    const std::byte* addend = residual.address(work.batch(), work.row + first_row, column);
#pragma unroll 1
    for (int row = 0; row < rows; row += kRowsAtOnce) {
      float values[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) values[i] = scratch[swizzled(i, warp.lane) + row * kWarpSize];
      if (residual.present()) {
        visit_dtype(residual.dtype, [&](auto dtype) {
#pragma unroll
          for (int i = 0; i < kRowsAtOnce; ++i, addend += residual.row_stride * size_of(dtype.value)) {
            const uint32_t bits = row + i < rows ? load_bits(addend, dtype.value) : 0;
            values[i] += params.epilogue.residual_scale * widen(bits, dtype.value);
          }
        });
      }
      visit_dtype(out.dtype, [&](auto dtype) {
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i, destination += out.row_stride * size_of(dtype.value)) {
          const uint32_t bits = round_to(values[i], dtype.value);
          if (row + i < rows) store_bits(destination, dtype.value, bits);
        }
      });
    }
  }
}

}  // namespace ridgeline::gpu
