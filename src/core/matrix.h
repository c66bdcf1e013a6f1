// A batch of matrices in any strides, as kernels address them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace ridgeline {

// An index, or sizes or strides, along two batch axes. Two cover [batch, heads] in any strides; further axes
// become separate launches.
struct BatchIndex {
  int64_t outer = 0;
  int64_t inner = 0;

  // Treating this as the batch sizes, returns the index of the nth matrix.
  RL_HOST_DEVICE BatchIndex at(int64_t n) const { return {n / inner, n % inner}; }
};

// Strides are in elements, and are 0 along an axis that is broadcast or has size 1.
struct Matrix {
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  BatchIndex batch_strides;

  RL_HOST_DEVICE bool present() const { return data != nullptr; }

  RL_HOST_DEVICE std::byte* address(BatchIndex batch, int64_t row, int64_t column) const {
    const int64_t first = batch.outer * batch_strides.outer + batch.inner * batch_strides.inner;
    return data + (first + row * row_stride + column * column_stride) * size_of(dtype);
  }
  RL_HOST_DEVICE float load(BatchIndex batch, int64_t row, int64_t column) const {
    return upcast(load_bits(address(batch, row, column), dtype), dtype);
  }
  RL_HOST_DEVICE void store(BatchIndex batch, int64_t row, int64_t column, float value) const {
    store_bits(address(batch, row, column), dtype, round_to(value, dtype));
  }

  RL_HOST_DEVICE Matrix transposed() const { return {data, dtype, column_stride, row_stride, batch_strides}; }
};

}  // namespace ridgeline
