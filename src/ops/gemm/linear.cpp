// linear: activation(x @ weight.T + bias) * scale + residual. rms_norm_linear normalises x first.
#include <utility>

#include "core/error.h"
#include "ops/axes.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/gemm/layer.h"
#include "ops/norm/norm.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kBias, kResidual, kScale };
constexpr InputSpec kInputs[] = {
    {.name = "x", .kind = ArrayKind::kOperand, .autocast = true},
    {.name = "weight", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "bias", .optional = true},
    {.name = "residual", .optional = true, .may_be_out = true},
    {.name = "scale", .optional = true}};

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
  for (const int which : {kResidual, kScale}) {
    if (const Tensor* term = arguments.inputs[which])
      check_broadcasts_to(kInputs[which].name, *term, as_dims(result_shape(arguments)));
  }
  layer::check_formats(arguments);
}

ResultTypes infer(const Arguments& arguments) {
  return {layer::result_type(arguments, result_shape(arguments))};
}

Gemm gemm_of(const Arguments& arguments, const Tensor& x, const Tensor& out) {
  Gemm gemm({x}, {*arguments.inputs[kWeight]}, out, arguments.inputs[kResidual]);
  gemm.follows_own_launch = &x != arguments.inputs[kX] && !x.empty();
  gemm.epilogue.relu_after_residual =
      arguments.choice(layer::kActivation) == layer::kAddRelu && arguments.inputs[kResidual] != nullptr;
  if (!gemm.epilogue.relu_after_residual) gemm.epilogue.activation = layer::activation_of(arguments);
  gemm.fast_accum = arguments.flag(layer::kFastAccum);
  gemm.gate_rows = layer::gate_rows(arguments, out.size_from_end(0));
  if (const Tensor* scale = arguments.inputs[kScale]) gemm.scale = *scale;
  if (const Tensor* bias = arguments.inputs[kBias]) gemm.epilogue.bias = matrix_of(*bias);
  return gemm;
}

void multiply(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program) {
  Gemm gemm = gemm_of(arguments, x, out);
  if (arguments.inputs[kScale] == nullptr) return lower_gemm(gemm, program);
  if (lower_with_fused_scale(gemm, program)) return;
  const Tensor unscaled = gemm.out = program.temporary(out.shape, Dtype::kFloat32);
  const bool has_relu = std::exchange(gemm.epilogue.relu_after_residual, false);
  gemm.residual = gemm.scale = {};
  lower_gemm(gemm, program);
  lower_rows(
      {.statistic = RowStatistic::kNone,
       .activation = {has_relu ? ActivationKind::kRelu : ActivationKind::kNone}},
      {.x = &unscaled, .out = &out, .weight = arguments.inputs[kScale], .bias = arguments.inputs[kResidual]},
      program);
}

// The distance between neighbouring rows, over all leading axes, or 0 if they are not evenly spaced.
int64_t even_row_stride(const Tensor& tensor) {
  Axes<1> axes;
  for (int from_end = 1; from_end < tensor.rank(); ++from_end)
    axes.add({tensor.size_from_end(from_end), {tensor.stride_from_end(from_end)}});
  const int64_t stride = axes.take_longest().strides[0];
  return axes.take_longest().size == 1 ? stride : 0;
}

bool multiply_and_quantize(const Arguments& arguments, const Tensor& x, Program& program) {
  const Tensor& out = *arguments.out();
  const Tensor& scales = out.parts->scales;
  if (out.parts->scheme != default_spec(Format::kFp8E4m3).scheme || arguments.inputs[kScale] != nullptr ||
      arguments.inputs[kWeight]->rank() != 2 || out.stride_from_end(0) != 1 || even_row_stride(out) <= 1 ||
      even_row_stride(scales) == 0)
    return false;
  std::vector<GemmProblem> problems = problems_of(gemm_of(arguments, x, out));
  problems[0].out_scales = {scales.data, scales.dtype, even_row_stride(scales), scales.stride_from_end(0)};
  if (problems.size() > 1 || problems[0].out.column_stride != 1 || !program.quantizes_result(problems[0]))
    return false;
  program.add(problems[0]);
  return true;
}

void lower(const Arguments& arguments, Program& program) {
  layer::lower(arguments, *arguments.inputs[kX], multiply, program, multiply_and_quantize);
}

const Registered kLinear({.name = "linear",
                          .inputs = kInputs,
                          .attributes = kAttributes,
                          .results = layer::kResults,
                          .check = check,
                          .infer = infer,
                          .lower = lower,
                          .weight = {WeightSpec::kRowsOfK, "[N, K]", 1, 2}});

namespace normalized {

constexpr int kNormWeight = kScale + 1;
constexpr InputSpec kAllInputs[] = {
    {.name = "x", .autocast = true}, kInputs[kWeight], kInputs[kBias], kInputs[kResidual], kInputs[kScale],
    {.name = "norm_weight"}};

enum Attribute : uint8_t { kEpsilon = kAttributes.size(), kWeightOffset };
constexpr auto kAllAttributes = [] {
  std::array<AttributeSpec, kWeightOffset + 1> specs;
  std::ranges::copy(kAttributes, specs.begin());
  specs[kEpsilon] = AttributeSpec::real("eps");
  specs[kWeightOffset] = AttributeSpec::real("weight_offset");
  return specs;
}();

void check_with_norm(const Arguments& arguments) {
  check(arguments);
  check_shape("norm_weight", *arguments.inputs[kNormWeight], {arguments.inputs[kX]->shape.back()});
  checked_epsilon(arguments.real(kEpsilon));
}

void lower_with_norm(const Arguments& arguments, Program& program) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& out = *arguments.out();
  const RowNormProblem norm{.statistic = RowStatistic::kMeanSquare,
                            .epsilon = checked_epsilon(arguments.real(kEpsilon)),
                            .weight_offset = static_cast<float>(arguments.real(kWeightOffset)),
                            .weight = matrix_of(*arguments.inputs[kNormWeight])};
  if (out.parts == nullptr && arguments.choice(layer::kQuantizeInput) == 0) {
    const std::vector<GemmProblem> gemms = problems_of(gemm_of(arguments, x, out));
    const NormalizedGemmProblem fused{gemms[0], norm.weight, norm.epsilon, norm.weight_offset};
    // A column-major result is computed as its transpose, in which x is not A.
    if (gemms.size() == 1 && (out.size_from_end(0) == 1 || out.stride_from_end(0) == 1) &&
        program.fuses(fused))
      return program.add(fused);
  }
  const Tensor normalized = program.temporary(x.shape, x.dtype);
  if (!x.empty()) lower_rows(norm, {&x, &normalized, arguments.inputs[kNormWeight]}, program);
  layer::lower(arguments, normalized, multiply, program);
}

const Registered kRmsNormLinear({.name = "rms_norm_linear",
                                 .inputs = kAllInputs,
                                 .attributes = kAllAttributes,
                                 .results = layer::kResults,
                                 .check = check_with_norm,
                                 .infer = infer,
                                 .lower = lower_with_norm});

}  // namespace normalized
}  // namespace
}  // namespace ridgeline
