// What the grouped operations share: their checks, and their lowering to a GemmProblem with groups.
#pragma once

#include "ops/gemm/lowering.h"

namespace ridgeline {

// The weight must be [groups, N, k].
void check_grouped_weight(std::string_view name, const Tensor& weight, int64_t k);

// The bias may be null. Otherwise it must broadcast to [groups, N].
void check_grouped_bias(std::string_view name, const Tensor* bias, const Tensor& weight);

void check_shape(std::string_view name, const Tensor& tensor, const Dims& needed);

// The last two axes of an array of indices.
Indices indices_of(const Tensor& tensor);

// A grouped GEMM's checked arguments.
struct GroupedGemm {
  const Tensor& x;       // [rows, K], or with a matrix for each group.
  const Tensor& weight;  // [groups, N, K]
  const Tensor& out;     // Plain, not empty, and with x's rank.
  Groups groups;         // Their count is taken from the weight.
  const Tensor* bias = nullptr;
  const Tensor* residual = nullptr;
  Activation activation = {};
  GateRows gate_rows = {};
};

GemmProblem problem_of(const GroupedGemm& gemm);

}  // namespace ridgeline
