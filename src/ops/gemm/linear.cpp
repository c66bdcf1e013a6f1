// linear: activation(x @ weight.T + bias) + residual.
#include "core/error.h"
#include "ops/gemm/layer.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kBias, kResidual };
constexpr InputSpec kInputs[] = {{.name = "x", .kind = InputKind::kOperand},
                                 {.name = "weight", .kind = InputKind::kOperand},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .may_be_out = true}};

constexpr auto kAttributes = [] {
  auto specs = std::to_array(layer::kAttributes);
  specs[layer::kActivation].choices = layer::kLinearActivations;
  return specs;
}();

ResultSpec infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() == 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  const int64_t k = x.shape.back();
  if (weight.rank() < 1 || weight.rank() > 2 || weight.shape.back() != k) {
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape, ", but must be [N, ", k,
         "] for x of shape ", x.shape);
  }
  const int64_t columns = layer::result_columns(arguments, "weight", weight);
  if (const Tensor* bias = arguments.inputs[kBias]) {
    const int64_t rows = weight.size_from_end(1);
    if (bias->rank() > 1 || (bias->size_from_end(0) != rows && bias->size_from_end(0) != 1)) {
      fail(Failure::kInvalidValue, "bias has shape ", bias->shape, ", but must be [", rows,
           "] for weight of shape ", weight.shape);
    }
  }

  Dims shape = x.shape;
  shape.remove(x.rank() - 1);
  if (weight.rank() == 2) shape.push_back(columns);
  if (const Tensor* residual = arguments.inputs[kResidual]) check_broadcasts_to("residual", *residual, shape);
  return layer::result_of(arguments, shape);
}

void multiply(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program) {
  Gemm product({x}, {*arguments.inputs[kWeight]}, out, arguments.inputs[kResidual]);
  product.follows_own_launch = &x != arguments.inputs[kX] && !x.empty();
  product.epilogue.relu_after_residual = arguments.attributes[layer::kActivation].choice == layer::kAddRelu &&
                                         arguments.inputs[kResidual] != nullptr;
  if (!product.epilogue.relu_after_residual) product.epilogue.activation = layer::activation_of(arguments);
  product.gate_rows = layer::gate_rows(arguments, out.size_from_end(0));
  if (const Tensor* bias = arguments.inputs[kBias]) product.epilogue.bias = matrix_of(*bias);
  lower_gemm(product, program);
}

void lower(const Arguments& arguments, Program& program) { layer::lower(arguments, multiply, program); }

}  // namespace

constinit const Operation kLinear{"linear", kInputs, kAttributes, infer, lower};

}  // namespace ridgeline
