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
    operand.global_scale.batch_strides.inner = tensor.parts->global_scale.stride_from_end(kGroupAxis);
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

GemmProblem problem_of(const GroupedGemm& product) {
  GemmProblem problem{.m = product.out.size_from_end(1),
                      .n = product.out.size_from_end(0),
                      .k = product.x.size_from_end(0),
                      .batch_sizes = {1, product.weight.shape[0]},
                      .a = grouped_operand(product.x),
                      .b = grouped_operand(product.weight),
                      .out = matrix_of(product.out),
                      .epilogue = {.activation = product.activation},
                      .groups = product.groups};
  problem.groups.count = product.weight.shape[0];
  problem.out.batch_strides.inner = product.out.stride_from_end(kGroupAxis);
  if (product.residual != nullptr) problem.epilogue.residual = matrix_of(*product.residual);
  if (product.bias != nullptr) {
    Matrix& bias = problem.epilogue.bias = matrix_of(*product.bias);
    std::swap(bias.batch_strides.inner, bias.row_stride);
  }
  if (problem.gated()) split_gate(problem, product.gate_rows);
  return problem;
}

}  // namespace ridgeline
