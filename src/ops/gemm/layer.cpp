#include "ops/gemm/layer.h"

#include <cmath>

#include "core/error.h"

namespace ridgeline::layer {
namespace {

enum class GateLayout : uint8_t { kFirst, kSecond, kInterleaved };

}  // namespace

Activation activation_of(const Arguments& arguments) {
  const int choice = arguments.choice(kActivation);
  if (choice == kAddRelu) return {ActivationKind::kRelu};
  if (choice == kGegluTanh) return {ActivationKind::kGegluTanh};
  if (choice == kSquaredRelu) return {ActivationKind::kSquaredRelu};
  if (choice != kClampedSwiglu) return {.kind = static_cast<ActivationKind>(choice)};
  const auto number = [&](Attribute which) { return static_cast<float>(arguments.real(which)); };
  const Activation swiglu{ActivationKind::kSwiglu, number(kSwigluAlpha), number(kSwigluLimit),
                          number(kSwigluUpOffset)};
  if (!std::isfinite(swiglu.alpha) || !std::isfinite(swiglu.up_offset) || !(swiglu.limit > 0)) {
    fail(Failure::kInvalidValue, "activation is SwiGLU(", swiglu.alpha, ", ", swiglu.limit, ", ",
         swiglu.up_offset, "), but needs a finite alpha, a positive limit and a finite up_offset");
  }
  return swiglu;
}

GateRows gate_rows(const Arguments& arguments, int64_t n) {
  const auto layout = arguments.choice<GateLayout>(kGateLayout);
  if (layout == GateLayout::kInterleaved) return {0, 1, 2};
  return layout == GateLayout::kFirst ? GateRows{0, n, 1} : GateRows{n, 0, 1};
}

Size result_columns(const Arguments& arguments, const Tensor& weight) {
  const Size rows = size_from_end(weight, 1);
  return activation_of(arguments).gated() ? rows / 2 : rows;
}

int64_t checked_columns(const Arguments& arguments, int weight_input) {
  const Tensor& weight = *arguments.inputs[weight_input];
  if (activation_of(arguments).gated() && weight.size_from_end(1) % 2 != 0) {
    fail(Failure::kInvalidValue, arguments.input_name(weight_input), " has shape ", weight.shape,
         ", but a gated activation needs an even number of rows");
  }
  return result_columns(arguments, weight).value();
}

void check_formats(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (const auto input_spec = optional_spec(arguments.choice(kQuantizeInput))) {
    if (x.parts != nullptr)
      fail(Failure::kInvalidType, "x is a Quantized, but with quantize_input must be plain");
    check_quantizable("x", x.shape, input_spec->scheme);
  } else {
    check_operand_dtypes(arguments, kX, kWeight);
  }
  if (arguments.choice(kOutFormat) != 0 && arguments.choice(kOutDtype) != 0)
    fail(Failure::kInvalidValue, "out_dtype and out_format are both given, but only one may be");
}

ResultType result_type(const Arguments& arguments, const Sizes& shape) {
  const Tensor& x = *arguments.inputs[kX];
  const Dtype usual = x.parts != nullptr ? Dtype::kBfloat16 : x.dtype;
  return {shape, result_dtype(arguments, arguments.choice(kOutDtype), usual),
          optional_spec(arguments.choice(kOutFormat))};
}

Tensor quantized_copy(const Tensor& source, const QuantizedSpec& spec, Quantized& parts, Program& program) {
  Tensor copy = program.temporary(source.shape, spec, parts);
  lower_quantize(source, copy, {}, program);
  return copy;
}

void lower(const Arguments& arguments, const Tensor& x, Multiply multiply, Program& program,
           MultiplyAndQuantize fused) {
  const auto multiply_into_result = [&](const Tensor& input) {
    const Tensor& out = *arguments.out();
    if (out.parts == nullptr) return multiply(arguments, input, out, program);
    if (fused != nullptr && !out.empty() && fused(arguments, input, program)) return;
    const Tensor unrounded = program.temporary(out.shape, Dtype::kFloat32);
    if (!out.empty()) multiply(arguments, input, unrounded, program);
    lower_quantize(unrounded, out, {}, program);
  };
  const auto spec = optional_spec(arguments.choice(kQuantizeInput));
  if (!spec) return multiply_into_result(x);
  Quantized parts;
  multiply_into_result(quantized_copy(x, *spec, parts, program));
}

}  // namespace ridgeline::layer
