// Which of the rotation's kernels a problem suits.
#pragma once

#include <algorithm>
#include <bit>

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "problem/rope/problem.h"

namespace ridgeline {

inline constexpr int kBundleHeads = 4;  // A bundle is some heads of one token, which share their tables.
inline constexpr int kMostRopeThreads = 256;

inline bool has_aligned_quads(const Matrix& matrix, Dtype dtype, int alignment = 4) {
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data) / size_of(dtype));
  return !matrix.present() ||
         (matrix.dtype == dtype && matrix.column_stride == 1 &&
          (first | matrix.row_stride | matrix.batch_strides.outer | matrix.batch_strides.inner) % alignment ==
              0);
}

inline bool has_aligned_quads(const RopeProblem& problem, Dtype dtype, Dtype table_dtype) {
  return problem.rotation.turned % 8 == 0 && has_aligned_quads(problem.cos, table_dtype) &&
         has_aligned_quads(problem.sin, table_dtype) &&
         std::ranges::all_of(problem.arrays, [&](const HeadArray& array) {
           return array.columns % 4 == 0 && has_aligned_quads(array.x, dtype) &&
                  has_aligned_quads(array.out, dtype) && has_aligned_quads(array.norm, dtype);
         });
}

// The lanes that take one head, or one bundle.
inline int rope_team(const RopeProblem& problem) {
  return static_cast<int>(
      std::bit_ceil<unsigned>(std::clamp(ceil_div(problem.arrays[0].columns, 8), 1, kWarpSize)));
}

inline bool has_bundles(const RopeProblem& problem) {
  const HeadArray& array = problem.arrays[0];
  const Dtype dtype = array.x.dtype;
  // Interleaved pairs are moved eight values at a time.
  const auto is_aligned = [&](const Matrix& matrix) {
    return has_aligned_quads(matrix, dtype, problem.rotation.interleaved ? 8 : 4);
  };
  return !array.is_cached && array.turns && problem.heads() == array.heads &&
         array.columns <= 8 * kWarpSize && array.columns % 8 == 0 && !problem.positions.present() &&
         problem.cos.row_stride == 0 && problem.sin.row_stride == 0 && size_of(dtype) == 2 &&
         is_aligned(array.x) && is_aligned(array.out) && is_aligned(array.norm) &&
         (has_aligned_quads(problem, dtype, dtype) || has_aligned_quads(problem, dtype, Dtype::kFloat32));
}

// A norm over a token's heads needs all their bundles in one block.
inline bool gpu_fuses(const RopeProblem& problem, const Gpu& /*gpu*/, const Options& /*options*/) {
  return has_bundles(problem) &&
         ceil_div(problem.heads(), kBundleHeads) * rope_team(problem) <= kMostRopeThreads;
}

}  // namespace ridgeline
