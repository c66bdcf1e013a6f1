// Vectorised access: a vector is a few neighbouring values of a row, which one GPU thread moves together.
#pragma once

#include <algorithm>

#include "backend/plan.h"
#include "core/matrix.h"

namespace ridgeline {

inline constexpr int kVectorValues = 8;

// Whether the matrix has this type, and each of its vectors can move by one or two aligned instructions.
inline bool has_whole_vectors(const Matrix& matrix, Dtype dtype) {
  const int64_t alignment = std::min(kPlannedAlignment, kVectorValues * size_of(dtype));
  const auto aligned = [&](int64_t stride) { return stride * size_of(dtype) % alignment == 0; };
  return !matrix.present() ||
         (matrix.dtype == dtype && matrix.column_stride == 1 &&
          reinterpret_cast<uintptr_t>(matrix.data) % alignment == 0 && aligned(matrix.row_stride) &&
          aligned(matrix.batch_strides.outer) && aligned(matrix.batch_strides.inner));
}

}  // namespace ridgeline
