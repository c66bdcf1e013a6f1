// The fused MLP problem: two linear layers in one kernel.
#pragma once

#include "core/epilogue.h"

namespace ridgeline {

// out = (activation(x w1^T + b1), rounded to x's type) w2^T + b2 + residual. The result is never empty. A
// back end is given this problem only if its `fuses` has accepted it.
struct MlpProblem {
  int64_t rows = 0;
  int64_t inputs = 0;
  int64_t hidden = 0;
  int64_t outputs = 0;
  Activation activation;
  Matrix x;
  Matrix w1;
  Matrix b1;
  Matrix w2;
  Matrix b2;
  Matrix residual;
  Matrix out;
};

template <class Visit>
void for_each_address(MlpProblem& problem, Visit&& visit) {
  auto& [rows, inputs, hidden, outputs, activation, x, w1, b1, w2, b2, residual, out] = problem;
  for (Matrix* matrix : {&x, &w1, &b1, &w2, &b2, &residual, &out}) visit(matrix->data);
}

}  // namespace ridgeline
