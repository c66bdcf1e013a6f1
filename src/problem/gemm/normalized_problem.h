// A GEMM whose rows of A are first RMS-normalised. A back end is given this problem only if its `fuses` has
// accepted it.
#pragma once

#include "problem/gemm/problem.h"

namespace ridgeline {

struct NormalizedGemmProblem {
  GemmProblem gemm;
  Matrix norm = {};  // The norm's weight.
  float epsilon = 0;
  float weight_offset = 0;
};

template <class Visit>
void for_each_address(NormalizedGemmProblem& problem, Visit&& visit) {
  auto& [gemm, norm, epsilon, weight_offset] = problem;
  for_each_address(gemm, visit);
  visit(norm.data);
}

}  // namespace ridgeline
