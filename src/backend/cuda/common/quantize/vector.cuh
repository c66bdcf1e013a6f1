// Loads and stores the few neighbouring values of a row that one thread converts. They move by vector
// instructions if they are complete, contiguous and aligned.
#pragma once

#include "core/operand.h"

namespace ridgeline::gpu {

struct VectorSpan {
  BatchIndex batch;
  int64_t row;
  int64_t column;
  int length;  // The number of valid values, which may be 0 or less.
};

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Words {
  uint32_t words[kBytes / 4];
};

template <class Vector>
RL_DEVICE bool holds_vector(const Matrix& matrix, const std::byte* address) {
  return matrix.column_stride == 1 && reinterpret_cast<uintptr_t>(address) % alignof(Vector) == 0;
}

// Loads and upcasts a vector. Values past `span.length` are zeros.
template <int kLength>
RL_DEVICE void load_vector(const Matrix& matrix, const VectorSpan& span, float (&values)[kLength]) {
  const std::byte* address = matrix.address(span.batch, span.row, span.column);
  visit_dtype(matrix.dtype, [&](auto dtype) {
    constexpr int kSize = size_of(decltype(dtype)::kValue);
    using Vector = Words<kLength * kSize>;
    if (span.length == kLength && holds_vector<Vector>(matrix, address)) {
      const auto vector = read_at<Vector>(address);
#pragma unroll
      for (int i = 0; i < kLength; ++i)
        values[i] = upcast(vector.words[i * kSize / 4] >> i * kSize % 4 * 8, dtype.kValue);
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i, address += matrix.column_stride * kSize)
        values[i] = upcast(i < span.length ? load_bits(address, dtype.kValue) : 0, dtype.kValue);
    }
  });
}

template <int kLength>
RL_DEVICE void store_vector(const Matrix& matrix, const VectorSpan& span, const float (&values)[kLength]) {
  std::byte* address = matrix.address(span.batch, span.row, span.column);
  visit_dtype(matrix.dtype, [&](auto dtype) {
    constexpr int kSize = size_of(decltype(dtype)::kValue);
    using Vector = Words<kLength * kSize>;
    if (span.length == kLength && holds_vector<Vector>(matrix, address)) {
      Vector vector{};
#pragma unroll
      for (int i = 0; i < kLength; ++i)
        vector.words[i * kSize / 4] |= round_to(values[i], dtype.kValue) << i * kSize % 4 * 8;
      write_at(address, vector);
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i, address += matrix.column_stride * kSize) {
        if (i < span.length) store_bits(address, dtype.kValue, round_to(values[i], dtype.kValue));
      }
    }
  });
}

}  // namespace ridgeline::gpu
