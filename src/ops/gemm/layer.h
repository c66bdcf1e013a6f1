// What linear, grouped_linear and moe share: their attributes, and quantising before and after a GEMM.
#pragma once

#include "ops/gemm/lowering.h"
#include "ops/quantize/quantize.h"

namespace ridgeline::layer {

// In the order of rl_activation. The first seven are also in that of ActivationKind.
inline constexpr std::array<std::string_view, 11> kLinearActivations = {
    "none",  "relu",           "gelu",     "gelu_tanh",  "silu",        "swiglu",
    "geglu", "clamped_swiglu", "add_relu", "geglu_tanh", "squared_relu"};
enum NamedActivation : uint8_t { kClampedSwiglu = 7, kAddRelu, kGegluTanh, kSquaredRelu };
inline constexpr auto kActivations = [] {
  auto names = kLinearActivations;
  names[kAddRelu] = "";
  return names;
}();
inline constexpr std::array<std::string_view, 3> kGateLayouts = {"first", "second", "interleaved"};

enum Attribute : uint8_t {
  kActivation,
  kSwigluAlpha,
  kSwigluLimit,
  kSwigluUpOffset,
  kGateLayout,
  kOutDtype,
  kQuantizeInput,
  kOutFormat,
  kFastAccum
};
inline constexpr AttributeSpec kAttributes[] = {AttributeSpec::choice("activation", kActivations),
                                                AttributeSpec::real("swiglu_alpha"),
                                                AttributeSpec::real("swiglu_limit"),
                                                AttributeSpec::real("swiglu_up_offset"),
                                                AttributeSpec::choice("gate_layout", kGateLayouts),
                                                AttributeSpec::choice("out_dtype", kOutDtypeChoices),
                                                AttributeSpec::choice("quantize_input", kOptionalFormats),
                                                AttributeSpec::choice("out_format", kOptionalFormats),
                                                AttributeSpec::flag("fast_accum")};

inline constexpr ResultSpec kResults[] = {{.format_attribute = "out_format"}};

// Every layer's first two inputs.
enum Input : uint8_t { kX, kWeight };

// For "add_relu" it is the plain ReLU, which applies where there is no residual.
Activation activation_of(const Arguments& arguments);
GateRows gate_rows(const Arguments& arguments, int64_t n);

// The weight's rows, or half of them under a gated activation.
Size result_columns(const Arguments& arguments, const Tensor& weight);
// Like result_columns, but for a weight with concrete sizes, whose number of rows it checks.
int64_t checked_columns(const Arguments& arguments, int weight_input);

// Checks the dtypes of x and the weight, and the attributes that quantise x and the result.
void check_formats(const Arguments& arguments);

// The dtype and any format of a result of this shape.
ResultType result_type(const Arguments& arguments, const Sizes& shape);

// Quantises a plain array into the workspace. `parts` must outlive the result.
Tensor quantized_copy(const Tensor& source, const QuantizedSpec& spec, Quantized& parts, Program& program);

// Adds the problems that write `out`, which is plain and not empty.
using Multiply = void (*)(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program);

// Adds a GEMM that quantises its own result, if there is one, and returns whether it did.
using MultiplyAndQuantize = bool (*)(const Arguments& arguments, const Tensor& x, Program& program);

// Adds the GEMM, and any launches that quantize_input and out_format ask for.
void lower(const Arguments& arguments, const Tensor& x, Multiply multiply, Program& program,
           MultiplyAndQuantize fused = nullptr);

}  // namespace ridgeline::layer
