// The problem of computing each element of an array from the same element of one or two others.
#pragma once

#include "core/activation.h"
#include "core/matrix.h"

namespace ridgeline {

enum class PointwiseFunction : uint8_t {
  kCopy,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kSigmoid,
  kTanh,
  kActivate
};

// out = function(a, b), computed in fp32. `scalar` stands in for an absent b. The result is never empty.
struct PointwiseProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  BatchIndex batch_sizes{1, 1};
  PointwiseFunction function = PointwiseFunction::kCopy;
  Activation activation;
  float scalar = 0;
  Matrix a;
  Matrix b;
  Matrix out;

  // Only then may the arrays have dtypes that are not plain.
  bool copies_bits() const { return function == PointwiseFunction::kCopy && a.dtype == out.dtype; }
};

template <class Visit>
void for_each_address(PointwiseProblem& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, function, activation, scalar, a, b, out] = problem;
  for (Matrix* matrix : {&a, &b, &out}) visit(matrix->data);
}

}  // namespace ridgeline
