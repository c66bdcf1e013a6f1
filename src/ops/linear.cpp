// linear: activation(x @ weight.T + bias) + residual.
#include <cmath>

#include "core/error.h"
#include "ops/product.h"

namespace ridgeline {
namespace {

// In the order of ActivationKind, and then SwiGLU with its parameters.
constexpr std::array<std::string_view, 8> kActivations = {"none", "relu",   "gelu",  "gelu_tanh",
                                                          "silu", "swiglu", "geglu", "clamped_swiglu"};
constexpr int kClampedSwiglu = 7;

enum class GateLayout : uint8_t { kFirst, kSecond, kInterleaved };
constexpr std::array<std::string_view, 3> kGateLayouts = {"first", "second", "interleaved"};

enum Input : uint8_t { kX, kWeight, kBias, kResidual };
constexpr InputSpec kInputs[] = {{.name = "x"},
                                 {.name = "weight"},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .may_be_out = true}};

enum Attribute : uint8_t { kActivation, kSwigluAlpha, kSwigluLimit, kSwigluUpOffset, kGateLayout, kOutDtype };
constexpr AttributeSpec kAttributes[] = {{"activation", kActivations},
                                         {"swiglu_alpha"},
                                         {"swiglu_limit"},
                                         {"swiglu_up_offset"},
                                         {"gate_layout", kGateLayouts},
                                         {"out_dtype", kOutDtypeChoices}};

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
  check_same_dtype("weight", weight, "x", x);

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

  ResultSpec result{x.shape, result_dtype(arguments, arguments.attributes[kOutDtype].choice, x.dtype),
                    x.device};
  result.shape.remove(x.rank() - 1);
  if (weight.rank() == 2) result.shape.push_back(gated ? rows / 2 : rows);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, result.shape);
  return result;
}

// Which of the weight's 2N rows are the gate's and which the up projection's.
struct GateRows {
  int64_t first_gate;
  int64_t first_up;
  int64_t step;
};

GateRows gate_rows(GateLayout layout, int64_t n) {
  if (layout == GateLayout::kInterleaved) return {0, 1, 2};
  return layout == GateLayout::kFirst ? GateRows{0, n, 1} : GateRows{n, 0, 1};
}

void split_gate(Product& product, GateLayout layout) {
  const int64_t n = product.out.shape.back();
  const GateRows rows = gate_rows(layout, n);
  Tensor& weight = product.b;
  const int64_t row_bytes = weight.strides[0] * size_of(weight.dtype);
  product.b_up = weight.data + rows.first_up * row_bytes;
  weight.data += rows.first_gate * row_bytes;
  weight.shape[0] = n;
  weight.strides[0] *= rows.step;

  Matrix& bias = product.epilogue.bias;
  if (!bias.present()) return;
  std::byte* up = bias.address({}, 0, rows.first_up);
  bias.data = bias.address({}, 0, rows.first_gate);
  bias.column_stride *= rows.step;
  product.epilogue.bias_up = bias;
  product.epilogue.bias_up.data = up;
}

void lower(const Arguments& arguments, Program& program) {
  Product product(*arguments.inputs[kX], *arguments.inputs[kWeight], *arguments.out,
                  arguments.inputs[kResidual]);
  product.epilogue.activation = activation_of(arguments);
  if (const Tensor* bias = arguments.inputs[kBias]) {
    product.epilogue.bias = {
        .data = bias->data, .dtype = bias->dtype, .column_stride = bias->stride_from_end(0)};
  }
  if (product.epilogue.activation.gated()) {
    split_gate(product, static_cast<GateLayout>(arguments.attributes[kGateLayout].choice));
  }
  lower_product(product, program);
}

}  // namespace

constinit const Operation kLinear{"linear", kInputs, kAttributes, infer, lower};

}  // namespace ridgeline
