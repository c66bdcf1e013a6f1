// grouped_linear: linear, with a separate weight and bias for each group of consecutive rows of x.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/gemm/layer.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kOffsets, kBias, kResidual };
constexpr InputSpec kInputs[] = {
    {.name = "x", .kind = ArrayKind::kOperand, .autocast = true},
    {.name = "weight", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "offsets", .kind = ArrayKind::kIndices},
    {.name = "bias", .optional = true},
    {.name = "residual", .optional = true, .may_be_out = true}};

void check(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() != 2) fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [rows, K]");
  check_grouped_weight("weight", weight, x.shape[1]);
  check_shape("offsets", *arguments.inputs[kOffsets], {weight.shape[0] + 1});
  check_grouped_bias("bias", arguments.inputs[kBias], weight);
  const Dims shape{x.shape[0], layer::checked_columns(arguments, kWeight)};
  if (const Tensor* residual = arguments.inputs[kResidual]) check_broadcasts_to("residual", *residual, shape);
  layer::check_formats(arguments);
}

ResultTypes infer(const Arguments& arguments) {
  const Size rows = size_from_end(*arguments.inputs[kX], 1);
  return {
      layer::result_type(arguments, {rows, layer::result_columns(arguments, *arguments.inputs[kWeight])})};
}

void multiply(const Arguments& arguments, const Tensor& x, const Tensor& out, Program& program) {
  program.add(problem_of({.x = x,
                          .weight = *arguments.inputs[kWeight],
                          .out = out,
                          .groups = {.layout = GroupLayout::kOffsets,
                                     .fills_gaps = true,
                                     .indices = indices_of(*arguments.inputs[kOffsets])},
                          .bias = arguments.inputs[kBias],
                          .residual = arguments.inputs[kResidual],
                          .activation = layer::activation_of(arguments),
                          .gate_rows = layer::gate_rows(arguments, out.shape[1])}));
}

void lower(const Arguments& arguments, Program& program) {
  layer::lower(arguments, *arguments.inputs[kX], multiply, program);
}

// It shares linear's options.
void adapt_c_fields(CFields& fields) {
  if (fields.take<const DLTensor*>("scale") != nullptr)
    fail(Failure::kInvalidValue, "scale is given, but only linear takes one");
}

const Registered kGroupedLinear({.name = "grouped_linear",
                                 .inputs = kInputs,
                                 .attributes = layer::kAttributes,
                                 .results = layer::kResults,
                                 .check = check,
                                 .infer = infer,
                                 .lower = lower,
                                 .adapt_c_fields = adapt_c_fields,
                                 .weight = {WeightSpec::kRowsOfK, "[groups, N, K]", 3, 3}});

}  // namespace
}  // namespace ridgeline
