// What linear, grouped_linear and moe share: their attributes, and quantising before and after a product.
#pragma once

#include "ops/gemm/lowering.h"
#include "ops/quantize/quantize.h"

namespace ridgeline::layer {

// In the order of ActivationKind, then SwiGLU with its parameters, and then the ReLU that follows the
// residual.
inline constexpr std::array<std::string_view, 9> kLinearActivations = {
    "none", "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "clamped_swiglu", "add_relu"};
inline constexpr int kClampedSwiglu = 7;
inline constexpr int kAddRelu = 8;
inline constexpr std::span<const std::string_view> kActivations(kLinearActivations.data(), kAddRelu);
inline constexpr std::array<std::string_view, 3> kGateLayouts = {"first", "second", "interleaved"};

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
inline constexpr AttributeSpec kAttributes[] = {{"activation", kActivations},
                                                {"swiglu_alpha"},
                                                {"swiglu_limit"},
                                                {"swiglu_up_offset"},
                                                {"gate_layout", kGateLayouts},
                                                {"out_dtype", kOutDtypeChoices},
                                                {"quantize_input", kOptionalFormats},
                                                {"out_format", kOptionalFormats}};

// Every layer's first two inputs.
enum Input : uint8_t { kX, kWeight };

// Of "add_relu", it is the plain ReLU that applies where there is no residual.
Activation activation_of(const Arguments& arguments);
GateRows gate_rows(const Arguments& arguments, int64_t n);

// The weight's rows, or half of them under a gate.
int64_t result_columns(const Arguments& arguments, std::string_view name, const Tensor& weight);

// The type and any format of a result of this shape.
ResultSpec result_of(const Arguments& arguments, const Dims& shape);

// A plain array in the workspace, quantised into it. `parts` must outlive the result.
Tensor quantized_copy(const Tensor& source, const QuantizedSpec& spec, Quantized& parts, Program& program);

// Adds the problems that write `out`, which is plain and not empty.
using Multiply = void (*)(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program);

// With the launches that quantize_input and out_format ask for.
void lower(const Arguments& arguments, Multiply multiply, Program& program);

}  // namespace ridgeline::layer
