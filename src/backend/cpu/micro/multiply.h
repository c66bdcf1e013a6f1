// Microkernel::multiply, transpose and slide.
#pragma once

#include "backend/cpu/micro/vector.h"
#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

// Two vectors a row: with a broadcast and b's two, the sums then just fill the registers.
inline constexpr int kColumns = 2 * kLanes;
inline constexpr int kMaxRows = kRegisters * 3 / 8;

template <int kRows, int kVectors>
void multiply_tile(const MicroGemm& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return multiply_tile<kRows - 1, kVectors>(product);
  }
  const auto [rows, columns, depth, a, a_stride, first_b, b_stride, c, c_stride, starts] = product;
  Vector sums[kRows * kVectors];
#pragma GCC unroll 32
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i)
    sums[i] = starts ? Vector{} : load(c + i / kVectors * c_stride + i % kVectors * kLanes);
  const float* b = first_b;
#pragma GCC unroll 4
  for (int p = 0; p < depth; ++p, b += b_stride) {
#pragma GCC unroll 32
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i)
      sums[i] += a[i / kVectors * a_stride + p] * load(b + i % kVectors * kLanes);
  }
#pragma GCC unroll 32
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i)
    store(c + i / kVectors * c_stride + i % kVectors * kLanes, sums[i]);
}

inline void multiply(const MicroGemm& product) {
  if (product.columns <= kLanes) return multiply_tile<kMaxRows, 1>(product);
  multiply_tile<kMaxRows, 2>(product);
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

inline void transpose(const float* rows, int64_t stride, int depth, float* panel) {
  if (depth < kLanes) {
    for (int64_t p = 0; p < depth; ++p) {
      for (int j = 0; j < kColumns; ++j) panel[p * kColumns + j] = load<float>(rows + j * stride + p);
    }
    return;
  }
  for (int j = 0; j < kColumns; j += kLanes) {
    for (int next = 0; next < depth; next += kLanes) {
      const int64_t p = next + kLanes <= depth ? next : depth - kLanes;  // The last square may overlap.
      transpose_square(rows + j * stride + p, stride, panel + p * kColumns + j);
    }
  }
}

inline void slide(int pixels, int taps, const float* inputs, int64_t step, int64_t dilation,
                  const float* weights, float* sums) {
  constexpr int64_t kPerRow = kWidestPanel / kLanes;
  for (int pixel = 0; pixel < pixels; ++pixel, inputs += step * kWidestPanel, sums += kWidestPanel) {
    Vector row[kPerRow];
    for (int64_t i = 0; i < kPerRow; ++i) row[i] = load(sums + i * kLanes);
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t i = 0; i < kPerRow; ++i)
        row[i] += load(inputs + tap * dilation * kWidestPanel + i * kLanes) *
                  load(weights + tap * kWidestPanel + i * kLanes);
    }
    for (int64_t i = 0; i < kPerRow; ++i) store(sums + i * kLanes, row[i]);
  }
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
