#include "backend/cuda/plan/gemm/fitted_route.h"

namespace ridgeline {

bool suits_fitted_tile(const GemmProblem& problem, const GemmShape& dense) {
  return dense.family == Family::kDense && size_of(dense.dtype) == 2 && !dense.grouped() && !dense.gated &&
         !dense.batch_invariant && !problem.a_has_windows && dense.a_major == Major::kK &&
         dense.b_major == Major::kK && problem.epilogue.bias.row_stride == 0 &&
         !problem.epilogue.scale.present();
}

int fitted_rows(const GemmShape& shape) {
  // A tile's start and end, and its loads of B, take about as long as this many more rows.
  constexpr int kOverheadRows = 64;
  const int64_t columns = int64_t{ceil_div(shape.n, 2 * kMmaRows)} * shape.batch_outer * shape.batch_inner;
  const auto work = [&](int rows) {
    return ceil_div(columns * ceil_div(shape.m, rows), shape.sm_limit) * (rows + kOverheadRows);
  };
  int best = kLeastFittedRows;
  for (int rows = best; rows <= kMostFittedRows; rows += kFittedRowStep) {
    if (work(rows) < work(best)) best = rows;
  }
  return best;
}

}  // namespace ridgeline
