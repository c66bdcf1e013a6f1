// What other operations share with the norms.
#pragma once

#include "dispatch/program.h"

namespace ridgeline {

// Throws unless it is finite and not negative.
float checked_epsilon(double epsilon);

inline Matrix optional_matrix(const Tensor* tensor) {
  return tensor != nullptr ? matrix_of(*tensor) : Matrix{};
}

// The arrays of a norm over rows. All but x and out may be null.
struct NormRows {
  const Tensor* x;
  const Tensor* out;
  const Tensor* weight = nullptr;
  const Tensor* bias = nullptr;
  const Tensor* residual = nullptr;
  const Tensor* sum = nullptr;
  const Tensor* out_scales = nullptr;
};

// Fills in the problem's sizes and arrays, for each launch that the arrays need.
std::vector<RowNormProblem> problems_of(RowNormProblem problem, const NormRows& rows);
void lower_rows(const RowNormProblem& problem, const NormRows& rows, Program& program);

}  // namespace ridgeline
