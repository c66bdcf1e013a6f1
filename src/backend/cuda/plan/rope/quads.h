// Whether a rotation can move four values at a time.
#pragma once

#include <algorithm>

#include "problem/rope/problem.h"

namespace ridgeline {

inline bool has_aligned_quads(const Matrix& matrix, Dtype dtype) {
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data) / size_of(dtype));
  return !matrix.present() ||
         (matrix.dtype == dtype && matrix.column_stride == 1 &&
          (first | matrix.row_stride | matrix.batch_strides.outer | matrix.batch_strides.inner) % 4 == 0);
}

inline bool has_aligned_quads(const RopeProblem& problem, Dtype dtype, Dtype table_dtype) {
  return problem.rotation.turned % 8 == 0 && has_aligned_quads(problem.cos, table_dtype) &&
         has_aligned_quads(problem.sin, table_dtype) &&
         std::ranges::all_of(problem.arrays, [&](const HeadArray& array) {
           return array.columns % 4 == 0 && has_aligned_quads(array.x, dtype) &&
                  has_aligned_quads(array.out, dtype) && has_aligned_quads(array.norm, dtype);
         });
}

}  // namespace ridgeline
