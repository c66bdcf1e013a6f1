// When a plain GEMM takes a tile whose height is fitted to its rows. Dense tiles are multiples of 64 rows
// tall, so they can waste much of a wave on a few hundred rows.
#pragma once

#include "backend/cuda/plan/gemm/shape.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// `dense` is the GEMM's shape for a dense tile.
bool suits_fitted_tile(const GemmProblem& problem, const GemmShape& dense);

// The height that leaves the least work to the busiest SM.
int fitted_rows(const GemmShape& shape);

}  // namespace ridgeline
