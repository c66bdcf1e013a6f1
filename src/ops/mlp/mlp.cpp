// mlp: activation(x @ w1.T + b1) @ w2.T + b2 + residual.
#include "core/error.h"
#include "dispatch/program.h"
#include "ops/axes.h"
#include "ops/gemm/layer.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kW1, kB1, kW2, kB2, kResidual };
constexpr InputSpec kInputs[] = {
    {.name = "x", .kind = ArrayKind::kOperand, .autocast = true},
    {.name = "w1", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "b1", .optional = true},
    {.name = "w2", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "b2", .optional = true},
    {.name = "residual", .optional = true, .may_be_out = true}};

void check_layer(const Arguments& arguments, Input which, Input bias_input, int64_t k_size) {
  const Tensor& weight = *arguments.inputs[which];
  const std::string_view name = kInputs[which].name;
  if (weight.rank() != 2 || weight.shape[1] != k_size)
    fail(Failure::kInvalidValue, name, " has shape ", weight.shape, ", but must be [N, ", k_size, "]");
  if (const Tensor* bias = arguments.inputs[bias_input];
      bias != nullptr && bias->shape != Dims{weight.shape[0]}) {
    fail(Failure::kInvalidValue, kInputs[bias_input].name, " has shape ", bias->shape, ", but must be [",
         weight.shape[0], "] for ", name, " of shape ", weight.shape);
  }
}

Dims with_columns(Dims shape, int64_t columns) {
  shape[shape.size() - 1] = columns;
  return shape;
}

Dtype hidden_dtype(const Arguments& arguments) {
  return gemm_dtype(*arguments.inputs[kX], *arguments.inputs[kW1]);
}

ResultTypes infer(const Arguments& arguments) {
  Sizes shape = sizes_of(*arguments.inputs[kX], 1);
  shape.push_back(size_from_end(*arguments.inputs[kW2], 1));
  return {{shape, result_dtype(arguments, 0, hidden_dtype(arguments))}};
}

void check(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& w2 = *arguments.inputs[kW2];
  if (x.rank() == 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  check_layer(arguments, kW1, kB1, x.shape.back());
  check_layer(arguments, kW2, kB2, layer::checked_columns(arguments, kW1));
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, with_columns(x.shape, w2.shape[0]));
  check_operand_dtypes(arguments, kX, kW1);
  if (const Dtype dtype = hidden_dtype(arguments); w2.parts == nullptr && w2.dtype != dtype)
    fail(Failure::kInvalidType, "w2 is ", name_of(w2.dtype), ", but must be ", name_of(dtype),
         " like the hidden layer");
}

// The MLP can be one problem if its operands are plain and not empty, and its leading axes merge into one.
std::optional<MlpProblem> as_one_problem(const Arguments& arguments) {
  const auto& inputs = arguments.inputs;
  for (const Input operand : {kX, kW1, kW2}) {
    if (inputs[operand]->parts != nullptr || inputs[operand]->empty()) return std::nullopt;
  }
  const auto matrix = [&](Input which) {
    return inputs[which] == nullptr ? Matrix{} : matrix_of(*inputs[which]);
  };
  const Tensor& out = *arguments.out();
  MlpProblem problem{.inputs = inputs[kW1]->shape[1],
                     .hidden = inputs[kW2]->shape[1],
                     .outputs = out.shape.back(),
                     .activation = layer::activation_of(arguments),
                     .x = matrix(kX),
                     .w1 = matrix(kW1),
                     .b1 = matrix(kB1),
                     .w2 = matrix(kW2),
                     .b2 = matrix(kB2),
                     .residual = matrix(kResidual),
                     .out = matrix_of(out)};
  Axes<3> axes;
  for (int axis = 1; axis < out.rank(); ++axis) {
    axes.add({out.size_from_end(axis),
              {inputs[kX]->stride_from_end(axis), out.stride_from_end(axis),
               inputs[kResidual] == nullptr ? 0 : inputs[kResidual]->stride_from_end(axis)}});
  }
  const auto by_size = [](const Axis<3>& axis) { return axis.size; };
  const Axis<3> rows = axes.take_best(by_size);
  if (axes.take_best(by_size).size > 1) return std::nullopt;
  problem.rows = rows.size;
  problem.x.row_stride = rows.strides[0];
  problem.out.row_stride = rows.strides[1];
  problem.residual.row_stride = rows.strides[2];
  return problem;
}

void lower(const Arguments& arguments, Program& program) {
  if (const auto problem = as_one_problem(arguments); problem && program.fuses(*problem))
    return program.add(*problem);
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& w2 = *arguments.inputs[kW2];
  const Tensor hidden = program.temporary(with_columns(x.shape, w2.shape[1]), hidden_dtype(arguments));
  if (!hidden.empty()) {
    Gemm first({x}, {*arguments.inputs[kW1]}, hidden, nullptr);
    first.epilogue.activation = layer::activation_of(arguments);
    first.gate_rows = layer::gate_rows(arguments, w2.shape[1]);
    if (const Tensor* bias = arguments.inputs[kB1]) first.epilogue.bias = matrix_of(*bias);
    lower_gemm(first, program);
  }
  Gemm second({hidden}, {w2}, *arguments.out(), arguments.inputs[kResidual]);
  second.follows_own_launch = !hidden.empty();
  if (const Tensor* bias = arguments.inputs[kB2]) second.epilogue.bias = matrix_of(*bias);
  lower_gemm(second, program);
}

const Registered kMlp({.name = "mlp",
                       .inputs = kInputs,
                       .attributes = std::span(layer::kAttributes).first(layer::kOutDtype),
                       .check = check,
                       .infer = infer,
                       .lower = lower,
                       .weight = {WeightSpec::kRowsOfK, "[N, K]", 2, 2}});

}  // namespace
}  // namespace ridgeline
