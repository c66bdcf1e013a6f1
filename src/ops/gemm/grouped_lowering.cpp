#include "ops/gemm/grouped_lowering.h"

#include "core/error.h"

namespace ridgeline {
namespace {

constexpr int kGroupAxis = 2;  // From the end.

Operand grouped_operand(const Tensor& tensor) {
  Operand operand = operand_of(tensor);
  operand.values.batch_strides.inner = tensor.stride_from_end(kGroupAxis);
  if (tensor.parts == nullptr) {
    operand.block_columns = is_plain(tensor.dtype) ? 1 : kWholeAxis;
  } else {
    operand.scales.batch_strides.inner = tensor.parts->scales.stride_from_end(kGroupAxis);
    (is_integer(tensor.dtype) ? operand.zeros : operand.global_scale).batch_strides.inner =
        tensor.parts->third.stride_from_end(kGroupAxis);
  }
  return operand;
}

}  // namespace

void check_grouped_weight(std::string_view name, const Tensor& weight, int64_t k) {
  if (weight.rank() == 3 && weight.shape.back() == k) return;
  fail(Failure::kInvalidValue, name, " has shape ", weight.shape, ", but must be [groups, N, ", k, ']');
}

void check_grouped_bias(std::string_view name, const Tensor* bias, const Tensor& weight) {
  const Dims needed{weight.shape[0], weight.shape[1]};
  if (bias == nullptr || broadcasts_to(*bias, needed)) return;
  fail(Failure::kInvalidValue, name, " has shape ", bias->shape, ", but must broadcast to ", needed,
       " for a weight of shape ", weight.shape);
}

void check_shape(std::string_view name, const Tensor& tensor, const Dims& needed) {
  if (tensor.shape != needed)
    fail(Failure::kInvalidValue, name, " has shape ", tensor.shape, ", but must be ", needed);
}

Indices indices_of(const Tensor& tensor) {
  const int size = size_of(tensor.dtype);
  return {tensor.data, tensor.stride_from_end(1) * size, tensor.stride_from_end(0) * size,
          tensor.dtype == Dtype::kInt64};
}

GemmProblem problem_of(const GroupedGemm& gemm) {
  GemmProblem problem{.m = gemm.out.size_from_end(1),
                      .n = gemm.out.size_from_end(0),
                      .k = gemm.x.size_from_end(0),
                      .batch_sizes = {1, gemm.weight.shape[0]},
                      .a = grouped_operand(gemm.x),
                      .b = grouped_operand(gemm.weight),
                      .out = matrix_of(gemm.out),
                      .epilogue = {.activation = gemm.activation},
                      .groups = gemm.groups};
  problem.groups.count = gemm.weight.shape[0];
  problem.out.batch_strides.inner = gemm.out.stride_from_end(kGroupAxis);
  if (gemm.residual != nullptr) problem.epilogue.residual = matrix_of(*gemm.residual);
  if (gemm.bias != nullptr) {
    Matrix& bias = problem.epilogue.bias = matrix_of(*gemm.bias);
    std::swap(bias.batch_strides.inner, bias.row_stride);
  }
  if (problem.gated()) split_gate(problem, gemm.gate_rows);
  return problem;
}

}  // namespace ridgeline
