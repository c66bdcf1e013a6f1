#include "backend/cuda/plan/gemm/fitted_route.h"

#include "backend/cuda/plan/gemm/tiles.h"

namespace ridgeline {
namespace {

constexpr int kColumns = 2 * kMmaRows;

// In elements of the result. A tile's start and end count as a few more rows.
double busiest_work(int64_t waves, int rows, int columns) {
  constexpr int kOverhead = 16 * kColumns;
  return static_cast<double>(waves) * (rows * columns + kOverhead);
}

double fitted_work(const GemmShape& shape, int rows) {
  const int64_t tiles =
      int64_t{ceil_div(shape.m, rows)} * ceil_div(shape.n, kColumns) * shape.batch_outer * shape.batch_inner;
  return busiest_work(ceil_div(tiles, shape.sm_limit), rows, kColumns);
}

}  // namespace

bool suits_fitted_tile(const GemmProblem& problem, const GemmShape& dense) {
  return dense.family == Family::kDense && size_of(dense.dtype) == 2 && !dense.grouped() && !dense.gated &&
         !dense.batch_invariant && !problem.a_has_windows && dense.a_major == Major::kK &&
         dense.b_major == Major::kK && problem.epilogue.bias.row_stride == 0;
}

int fitted_rows(const GemmShape& shape) {
  int best = kLeastFittedRows;
  for (int rows = best; rows <= kMostFittedRows; rows += kFittedRowStep) {
    if (fitted_work(shape, rows) < fitted_work(shape, best)) best = rows;
  }
  return best;
}

// Its epilogue does not overlap the next mainloop, so K must be long. Split-K and narrow tiles are for GEMMs
// that the tensor cores do not bound.
bool fitted_tile_gains(const GemmShape& dense, const HopperConfig& best_dense) {
  constexpr int kLeastK = 1024;
  constexpr double kMargin = 0.95;
  const Tile& tile = kTiles[best_dense.tile];
  if (dense.k < kLeastK || best_dense.cluster.splits > 1 ||
      tile.rows * tile.columns < kLeastFittedRows * kColumns)
    return false;
  const int steps = count_clusters(tile_grid(dense, tile), best_dense.cluster).steps;
  return fitted_work(dense, fitted_rows(dense)) <
         kMargin * busiest_work(ceil_div(steps, best_dense.clusters), tile.rows, tile.columns);
}

}  // namespace ridgeline
