// linear: activation(x @ weight.T + bias) + residual.
#include <cmath>

#include "core/error.h"
#include "ops/product.h"
#include "ops/quantize.h"

namespace ridgeline {
namespace {

// In the order of ActivationKind, and then SwiGLU with its parameters.
constexpr std::array<std::string_view, 8> kActivations = {"none", "relu",   "gelu",  "gelu_tanh",
                                                          "silu", "swiglu", "geglu", "clamped_swiglu"};
constexpr int kClampedSwiglu = 7;

enum class GateLayout : uint8_t { kFirst, kSecond, kInterleaved };
constexpr std::array<std::string_view, 3> kGateLayouts = {"first", "second", "interleaved"};

enum Input : uint8_t { kX, kWeight, kBias, kResidual };
constexpr InputSpec kInputs[] = {{.name = "x", .quantizable = true},
                                 {.name = "weight", .quantizable = true},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .may_be_out = true}};

enum Attribute : uint8_t {
  kActivation,
  kSwigluAlpha,
  kSwigluLimit,
  kSwigluUpOffset,
  kGateLayout,
  kOutDtype,
  kQuantizeInput,
  kOutFormat
};
constexpr AttributeSpec kAttributes[] = {{"activation", kActivations},
                                         {"swiglu_alpha"},
                                         {"swiglu_limit"},
                                         {"swiglu_up_offset"},
                                         {"gate_layout", kGateLayouts},
                                         {"out_dtype", kOutDtypeChoices},
                                         {"quantize_input", kOptionalFormats},
                                         {"out_format", kOptionalFormats}};

Activation activation_of(const Arguments& arguments) {
  const int choice = arguments.attributes[kActivation].choice;
  if (choice != kClampedSwiglu) return {.kind = static_cast<ActivationKind>(choice)};
  const auto number = [&](Attribute which) { return static_cast<float>(arguments.attributes[which].number); };
  const Activation swiglu{ActivationKind::kSwiglu, number(kSwigluAlpha), number(kSwigluLimit),
                          number(kSwigluUpOffset)};
  if (!std::isfinite(swiglu.alpha) || !std::isfinite(swiglu.up_offset) || !(swiglu.limit > 0)) {
    fail(Failure::kInvalidValue, "activation is SwiGLU(", swiglu.alpha, ", ", swiglu.limit, ", ",
         swiglu.up_offset, "), but needs a finite alpha, a positive limit and a finite up_offset");
  }
  return swiglu;
}

ResultSpec infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() == 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  const int64_t k = x.shape.back();
  if (weight.rank() < 1 || weight.rank() > 2 || weight.shape.back() != k) {
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape, ", but must be [N, ", k,
         "] for x of shape ", x.shape);
  }
  Dtype dtype = x.dtype;
  if (const auto input_spec = optional_spec(arguments.attributes[kQuantizeInput].choice)) {
    if (x.parts != nullptr)
      fail(Failure::kInvalidType, "x is a Quantized, but with quantize_input must be plain");
    part_specs("x", x.shape, *input_spec);
  } else {
    dtype = x.parts != nullptr ? Dtype::kBfloat16 : product_dtype("x", x, "weight", weight);
  }

  const int64_t rows = weight.size_from_end(1);
  const bool gated = activation_of(arguments).gated();
  if (gated && rows % 2 != 0) {
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape,
         ", but a gated activation needs an even number of rows");
  }
  if (const Tensor* bias = arguments.inputs[kBias]) {
    if (bias->rank() > 1 || (bias->size_from_end(0) != rows && bias->size_from_end(0) != 1)) {
      fail(Failure::kInvalidValue, "bias has shape ", bias->shape, ", but must be [", rows,
           "] for weight of shape ", weight.shape);
    }
  }

  ResultSpec result{x.shape, result_dtype(arguments, arguments.attributes[kOutDtype].choice, dtype),
                    x.device};
  result.shape.remove(x.rank() - 1);
  if (weight.rank() == 2) result.shape.push_back(gated ? rows / 2 : rows);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, result.shape);
  if (const auto out_spec = optional_spec(arguments.attributes[kOutFormat].choice)) {
    if (arguments.attributes[kOutDtype].choice != 0)
      fail(Failure::kInvalidValue, "out_dtype and out_format are both given, but only one may be");
    part_specs("the result", result.shape, *out_spec);
    result.dtype = out_spec->scheme.spec().values;
    result.quantized = out_spec;
  }
  return result;
}

GateRows gate_rows(GateLayout layout, int64_t n) {
  if (layout == GateLayout::kInterleaved) return {0, 1, 2};
  return layout == GateLayout::kFirst ? GateRows{0, n, 1} : GateRows{n, 0, 1};
}

void multiply(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program) {
  Product product({x}, {*arguments.inputs[kWeight]}, out, arguments.inputs[kResidual]);
  product.follows_own_launch = &x != arguments.inputs[kX] && !x.empty();
  product.epilogue.activation = activation_of(arguments);
  product.gate_rows =
      gate_rows(static_cast<GateLayout>(arguments.attributes[kGateLayout].choice), out.size_from_end(0));
  if (const Tensor* bias = arguments.inputs[kBias]) product.epilogue.bias = matrix_of(*bias);
  lower_product(product, program);
}

void multiply_into_result(const Arguments& arguments, const Tensor& x, Program& program) {
  const Tensor& out = *arguments.out;
  if (out.parts == nullptr) return multiply(arguments, x, out, program);
  const Tensor unrounded = program.temporary({out.shape, Dtype::kFloat32});
  if (!out.empty()) multiply(arguments, x, unrounded, program);
  lower_quantize(unrounded, out, {}, program);
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor& x = *arguments.inputs[kX];
  const auto spec = optional_spec(arguments.attributes[kQuantizeInput].choice);
  if (!spec) return multiply_into_result(arguments, x, program);
  Quantized parts;
  const Tensor quantized = program.temporary(x.shape, *spec, parts);
  lower_quantize(x, quantized, {}, program);
  multiply_into_result(arguments, quantized, program);
}

}  // namespace

constinit const Operation kLinear{"linear", kInputs, kAttributes, infer, lower};

}  // namespace ridgeline
