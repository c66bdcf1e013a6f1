#include "ops/gemm/layer.h"

#include <cmath>

#include "core/error.h"

namespace ridgeline::layer {
namespace {

enum class GateLayout : uint8_t { kFirst, kSecond, kInterleaved };

void multiply_into_result(const Arguments& arguments, const Tensor& x, Multiply multiply, Program& program) {
  const Tensor& out = *arguments.out;
  if (out.parts == nullptr) return multiply(arguments, x, out, program);
  const Tensor unrounded = program.temporary({out.shape, Dtype::kFloat32});
  if (!out.empty()) multiply(arguments, x, unrounded, program);
  lower_quantize(unrounded, out, {}, program);
}

}  // namespace

Activation activation_of(const Arguments& arguments) {
  const int choice = arguments.attributes[kActivation].choice;
  if (choice == kAddRelu) return {ActivationKind::kRelu};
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

GateRows gate_rows(const Arguments& arguments, int64_t n) {
  const auto layout = static_cast<GateLayout>(arguments.attributes[kGateLayout].choice);
  if (layout == GateLayout::kInterleaved) return {0, 1, 2};
  return layout == GateLayout::kFirst ? GateRows{0, n, 1} : GateRows{n, 0, 1};
}

int64_t result_columns(const Arguments& arguments, std::string_view name, const Tensor& weight) {
  const int64_t rows = weight.size_from_end(1);
  if (!activation_of(arguments).gated()) return rows;
  if (rows % 2 != 0) {
    fail(Failure::kInvalidValue, name, " has shape ", weight.shape,
         ", but a gated activation needs an even number of rows");
  }
  return rows / 2;
}

ResultSpec result_of(const Arguments& arguments, const Dims& shape) {
  const Tensor& x = *arguments.inputs[kX];
  Dtype dtype = x.dtype;
  if (const auto input_spec = optional_spec(arguments.attributes[kQuantizeInput].choice)) {
    if (x.parts != nullptr)
      fail(Failure::kInvalidType, "x is a Quantized, but with quantize_input must be plain");
    part_specs("x", x.shape, *input_spec);
  } else {
    dtype = x.parts != nullptr ? Dtype::kBfloat16 : gemm_dtype("x", x, "weight", *arguments.inputs[kWeight]);
  }

  ResultSpec result{shape, result_dtype(arguments, arguments.attributes[kOutDtype].choice, dtype), x.device};
  if (const auto out_spec = optional_spec(arguments.attributes[kOutFormat].choice)) {
    if (arguments.attributes[kOutDtype].choice != 0)
      fail(Failure::kInvalidValue, "out_dtype and out_format are both given, but only one may be");
    part_specs("the result", shape, *out_spec);
    result.dtype = out_spec->scheme.spec().values;
    result.quantized = out_spec;
  }
  return result;
}

Tensor quantized_copy(const Tensor& source, const QuantizedSpec& spec, Quantized& parts, Program& program) {
  Tensor copy = program.temporary(source.shape, spec, parts);
  lower_quantize(source, copy, {}, program);
  return copy;
}

void lower(const Arguments& arguments, Multiply multiply, Program& program) {
  const Tensor& x = *arguments.inputs[kX];
  const auto spec = optional_spec(arguments.attributes[kQuantizeInput].choice);
  if (!spec) return multiply_into_result(arguments, x, multiply, program);
  Quantized parts;
  multiply_into_result(arguments, quantized_copy(x, *spec, parts, program), multiply, program);
}

}  // namespace ridgeline::layer
