// Writes an epilogue subtile without TMA, and adds its residual, in any type, strides and alignment.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/subtiles.cuh"

namespace ridgeline::gpu {

// `scratch` holds 16 x 32 floats. The swizzle keeps both its writers and its readers off one another's banks.
RL_DEVICE int scratch_index(int row, int column) { return row * kWarpSize + (column ^ (row % 4 * 8)); }

// Copies this lane's column from the scratch to the result.
template <int kRowsAtOnce>
RL_DEVICE void write_column(const GemmParams& params, BatchIndex batch, const SubtilePlace& place, int column,
                            const float* scratch, int lane) {
  const Matrix& out = params.out;
  const Matrix& residual = params.epilogue.residual;
  std::byte* destination = out.address(batch, place.row, place.column + column);
  const std::byte* addend = residual.address(batch, place.row, place.column + column);
#pragma unroll 1
  for (int row = 0; row < place.rows; row += kRowsAtOnce) {
    float values[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) values[i] = scratch[scratch_index(i, lane) + row * kWarpSize];
    if (residual.present()) {
      visit_dtype(residual.dtype, [&](auto dtype) {
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i, addend += residual.row_stride * size_of(dtype.kValue)) {
          const uint32_t bits = row + i < place.rows ? load_bits(addend, dtype.kValue) : 0;
          values[i] += params.epilogue.residual_scale * upcast(bits, dtype.kValue);
        }
      });
      if (params.epilogue.relu_after_residual) {
#pragma unroll
        for (float& value : values) value = ptx::FastMath::at_least(value, 0.0F);
      }
    }
    visit_dtype(out.dtype, [&](auto dtype) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i, destination += out.row_stride * size_of(dtype.kValue)) {
        const uint32_t bits = round_to(values[i], dtype.kValue);
        if (row + i < place.rows) store_bits(destination, dtype.kValue, bits);
      }
    });
  }
}

// Four lanes fill a sector of an fp32 result, so it needs no transpose through shared memory.
template <class Traits>
RL_DEVICE void write_float_pairs(const Matrix& out, BatchIndex batch, const SubtilePlace& place, int lane,
                                 const typename Subtiles<Traits>::Values& values) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    if (row >= place.rows) break;
    auto* pairs = reinterpret_cast<float2*>(out.address(batch, place.row + row, place.column)) + lane % 4;
#pragma unroll
    for (int j = 0; j < Subtiles<Traits>::kWidth / 8; ++j) {
      if (8 * j < place.columns) pairs[4 * j] = {values[4 * j + 2 * half], values[4 * j + 2 * half + 1]};
    }
  }
}

// Transposes 32 columns at a time through shared memory, so that a lane has a column and each store is a row.
template <class Traits>
RL_DEVICE void write_strided(const GemmParams& params, BatchIndex batch, const SubtilePlace& place,
                             std::byte* slot, int lane, typename Subtiles<Traits>::Values& values) {
  constexpr int kValues = Subtiles<Traits>::kWidth / 2;
  constexpr int kRowsAtOnce = Traits::kConsumers == 2 ? 8 : 4;  // This many fit the registers.
  constexpr int kAtOnce = kWarpSize / 2;
  auto* scratch = reinterpret_cast<float*>(slot);
#pragma unroll 1
  for (int first = 0; first < place.columns; first += kWarpSize) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < (kValues < kAtOnce ? kValues : kAtOnce); i += 2) {
      const int index = scratch_index(lane / 4 + i % 4 * 4, i / 4 * 8 + lane % 4 * 2);
      *reinterpret_cast<float2*>(&scratch[index]) = {values[i], values[i + 1]};
    }
#pragma unroll
    for (int i = kAtOnce; i < kValues; ++i) values[i - kAtOnce] = values[i];
    __syncwarp();
    if (first + lane < place.columns)
      write_column<kRowsAtOnce>(params, batch, place, first + lane, scratch, lane);
  }
  __syncwarp();
}

}  // namespace ridgeline::gpu
