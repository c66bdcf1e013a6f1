// linear: activation(x @ weight.T + bias) + residual.
#include "core/error.h"
#include "ops/gemm/layer.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kBias, kResidual };
constexpr InputSpec kInputs[] = {
    {.name = "x", .kind = ArrayKind::kOperand, .autocast = true},
    {.name = "weight", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "bias", .optional = true},
    {.name = "residual", .optional = true, .may_be_out = true}};

constexpr auto kAttributes = [] {
  auto specs = std::to_array(layer::kAttributes);
  specs[layer::kActivation].choices = layer::kLinearActivations;
  return specs;
}();

Sizes result_shape(const Arguments& arguments) {
  const Tensor& weight = *arguments.inputs[kWeight];
  Sizes shape = sizes_of(*arguments.inputs[kX], 1);
  if (weight.rank() == 2) shape.push_back(layer::result_columns(arguments, weight));
  return shape;
}

void check(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() == 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  const int64_t k = x.shape.back();
  if (weight.rank() < 1 || weight.rank() > 2 || weight.shape.back() != k) {
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape, ", but must be [N, ", k,
         "] for x of shape ", x.shape);
  }
  layer::checked_columns(arguments, kWeight);
  if (const Tensor* bias = arguments.inputs[kBias]) {
    const int64_t rows = weight.size_from_end(1);
    if (bias->rank() > 1 || (bias->size_from_end(0) != rows && bias->size_from_end(0) != 1)) {
      fail(Failure::kInvalidValue, "bias has shape ", bias->shape, ", but must be [", rows,
           "] for weight of shape ", weight.shape);
    }
  }
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, as_dims(result_shape(arguments)));
  layer::check_formats(arguments);
}

ResultTypes infer(const Arguments& arguments) {
  return {layer::result_type(arguments, result_shape(arguments))};
}

void multiply(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program) {
  Gemm gemm({x}, {*arguments.inputs[kWeight]}, out, arguments.inputs[kResidual]);
  gemm.follows_own_launch = &x != arguments.inputs[kX] && !x.empty();
  gemm.epilogue.relu_after_residual =
      arguments.choice(layer::kActivation) == layer::kAddRelu && arguments.inputs[kResidual] != nullptr;
  if (!gemm.epilogue.relu_after_residual) gemm.epilogue.activation = layer::activation_of(arguments);
  gemm.gate_rows = layer::gate_rows(arguments, out.size_from_end(0));
  if (const Tensor* bias = arguments.inputs[kBias]) gemm.epilogue.bias = matrix_of(*bias);
  lower_gemm(gemm, program);
}

void lower(const Arguments& arguments, Program& program) { layer::lower(arguments, multiply, program); }

const Registered kLinear({.name = "linear",
                          .inputs = kInputs,
                          .attributes = kAttributes,
                          .results = layer::kResults,
                          .check = check,
                          .infer = infer,
                          .lower = lower,
                          .weight = {WeightSpec::kRowsOfK, "[N, K]", 1, 2}});

}  // namespace
}  // namespace ridgeline
