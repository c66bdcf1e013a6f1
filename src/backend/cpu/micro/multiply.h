// Microkernel::multiply, transpose and depthwise_row.
#pragma once

#include "backend/cpu/micro/vector.h"
#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

// A register tile is two vectors wide. Its accumulators, a broadcast value of a and two vectors of b then
// just fill the registers.
inline constexpr int kColumns = 2 * kLanes;
inline constexpr int kMaxRows = kRegisters * 3 / 8;

template <int kRows, int kVectors>
void multiply_tile(const MicroGemm& gemm) {
  if constexpr (kRows > 1) {
    if (gemm.rows < kRows) return multiply_tile<kRows - 1, kVectors>(gemm);
  }
  const auto [rows, columns, k, a, a_stride, first_b, b_stride, c, c_stride, zero_init] = gemm;
  Vector acc[kRows * kVectors];
#pragma GCC unroll 32
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i)
    acc[i] = zero_init ? Vector{} : load(c + i / kVectors * c_stride + i % kVectors * kLanes);
  const float* b = first_b;
#pragma GCC unroll 4
  for (int p = 0; p < k; ++p, b += b_stride) {
#pragma GCC unroll 32
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i)
      acc[i] += a[i / kVectors * a_stride + p] * load(b + i % kVectors * kLanes);
  }
#pragma GCC unroll 32
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i)
    store(c + i / kVectors * c_stride + i % kVectors * kLanes, acc[i]);
}

inline void multiply(const MicroGemm& gemm) {
  if (gemm.columns <= kLanes) return multiply_tile<kMaxRows, 1>(gemm);
  multiply_tile<kMaxRows, 2>(gemm);
}

// Zipping the upper half of the rows with the lower, once for each bit of a lane's index, transposes them.
inline void transpose_square(const float* rows, int64_t stride, float* panel) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = load(rows + i * stride);
#pragma GCC unroll 4
  for (int bit = 1; bit < kLanes; bit *= 2) {
    Vector zipped[kLanes];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + kLanes / 2], EachLane());
      zipped[2 * i + 1] = zip<kLanes / 2>(square[i], square[i + kLanes / 2], EachLane());
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) store(panel + i * kColumns, square[i]);
}

inline void transpose(const float* rows, int64_t stride, int k, float* panel) {
  if (k < kLanes) {
    for (int64_t p = 0; p < k; ++p) {
      for (int j = 0; j < kColumns; ++j) panel[p * kColumns + j] = load<float>(rows + j * stride + p);
    }
    return;
  }
  for (int j = 0; j < kColumns; j += kLanes) {
    for (int next = 0; next < k; next += kLanes) {
      const int64_t p = next + kLanes <= k ? next : k - kLanes;  // The last square may overlap.
      transpose_square(rows + j * stride + p, stride, panel + p * kColumns + j);
    }
  }
}

inline void depthwise_row(int pixels, int filter_size, const float* inputs, int64_t step, int64_t dilation,
                          const float* weights, float* acc) {
  constexpr int64_t kPerRow = kMaxPanelWidth / kLanes;
  for (int pixel = 0; pixel < pixels; ++pixel, inputs += step * kMaxPanelWidth, acc += kMaxPanelWidth) {
    Vector row[kPerRow];
    for (int64_t i = 0; i < kPerRow; ++i) row[i] = load(acc + i * kLanes);
    for (int64_t position = 0; position < filter_size; ++position) {
      for (int64_t i = 0; i < kPerRow; ++i)
        row[i] += load(inputs + position * dilation * kMaxPanelWidth + i * kLanes) *
                  load(weights + position * kMaxPanelWidth + i * kLanes);
    }
    for (int64_t i = 0; i < kPerRow; ++i) store(acc + i * kLanes, row[i]);
  }
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
