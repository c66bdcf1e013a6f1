// layer_norm, rms_norm and group_norm.
#include "ops/norm/norm.h"

#include <limits>

#include "core/error.h"
#include "ops/axes.h"
#include "ops/conv/images.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kBias, kResidual = kBias };
constexpr InputSpec kAffineInputs[] = {{.name = "x", .may_be_out = true},
                                       {.name = "weight", .optional = true},
                                       {.name = "bias", .optional = true}};
constexpr InputSpec kRmsInputs[] = {{.name = "x", .may_be_out = true},
                                    {.name = "weight", .optional = true},
                                    {.name = "residual", .optional = true, .may_be_out = true}};

enum Attribute : uint8_t { kEpsilon, kOutFormat, kGroups = kOutFormat, kActivation };
constexpr AttributeSpec kLayerAttributes[] = {AttributeSpec::real("eps"),
                                              AttributeSpec::real("weight_offset")};
constexpr AttributeSpec kRmsAttributes[] = {AttributeSpec::real("eps"),
                                            AttributeSpec::choice("out_format", kOptionalFormats),
                                            AttributeSpec::real("weight_offset")};
constexpr AttributeSpec kGroupAttributes[] = {AttributeSpec::real("eps"),
                                              AttributeSpec::integer("num_groups"),
                                              AttributeSpec::choice("activation", images::kActivations)};

constexpr ResultSpec kRmsResults[] = {{.format_attribute = "out_format"},
                                      {.name = "sum", .kind = ArrayKind::kPlain}};

float epsilon_of(const Arguments& arguments) { return checked_epsilon(arguments.real(kEpsilon)); }

// It is the last attribute of a layer norm and of an RMS norm.
float weight_offset_of(const Arguments& arguments) {
  return static_cast<float>(arguments.attributes.back().real);
}

// Checks that the weight, and the bias if `factors` is 2, have one value for each index along that axis of x.
void check_factors(const Arguments& arguments, int axis, int factors) {
  const Tensor& x = *arguments.inputs[kX];
  if (axis < 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  epsilon_of(arguments);
  for (int which = kWeight; which < kWeight + factors; ++which) {
    const Tensor* factor = arguments.inputs[which];
    if (factor == nullptr || factor->shape == Dims{x.shape[axis]}) continue;
    fail(Failure::kInvalidValue, kAffineInputs[which].name, " has shape ", factor->shape, ", but must be [",
         x.shape[axis], "] for x of shape ", x.shape);
  }
}

void check_layer(const Arguments& arguments) {
  check_factors(arguments, arguments.inputs[kX]->rank() - 1, 2);
}

ResultTypes infer_layer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  return {{sizes_of(x), x.dtype}};
}

void lower_layer(const Arguments& arguments, Program& program) {
  lower_rows({.epsilon = epsilon_of(arguments),
              .weight_offset = weight_offset_of(arguments),
              .weight = optional_matrix(arguments.inputs[kWeight]),
              .bias = optional_matrix(arguments.inputs[kBias])},
             {arguments.inputs[kX], arguments.out()}, program);
}

void check_rms(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  check_factors(arguments, x.rank() - 1, 1);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, x.shape);
}

ResultTypes infer_rms(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  ResultTypes types{{sizes_of(x), x.dtype, optional_spec(arguments.choice(kOutFormat))}};
  if (const Tensor* residual = arguments.inputs[kResidual])
    types.push_back({sizes_of(x), residual->dtype == x.dtype ? x.dtype : Dtype::kFloat32});
  return types;
}

void lower_rms(const Arguments& arguments, Program& program) {
  const Tensor& out = *arguments.out();
  const RowNormProblem problem{.statistic = RowStatistic::kMeanSquare,
                               .epsilon = epsilon_of(arguments),
                               .weight_offset = weight_offset_of(arguments),
                               .weight = optional_matrix(arguments.inputs[kWeight])};
  NormRows rows{arguments.inputs[kX], &out, arguments.inputs[kResidual], arguments.results[1]};
  if (out.parts == nullptr) return lower_rows(problem, rows, program);
  if (out.dtype == Dtype::kFloat8E4m3 && !out.empty()) {
    rows.out_scales = &out.parts->scales;
    return lower_rows(problem, rows, program);
  }
  const Tensor unrounded = program.temporary(out.shape, Dtype::kFloat32);
  rows.out = &unrounded;
  if (!out.empty()) lower_rows(problem, rows, program);
  lower_quantize(unrounded, out, {}, program);
}

void check_group(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.rank() < 2) fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [N, C, ...]");
  if (const int64_t groups = checked_count("num_groups", arguments.integer(kGroups), 1);
      x.shape[1] % groups != 0)
    fail(Failure::kInvalidValue, "num_groups is ", groups, ", but must divide the channels of x, of shape ",
         x.shape);
  check_factors(arguments, 1, 2);
}

ResultTypes infer_group(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  ResultType type{sizes_of(x), x.dtype};
  if (images::is_channels_last(x, 1)) type.order = images::channels_last_order(x.rank(), 1);
  return {type};
}

// Views the images as matrices with a row for each pixel. Returns an absent Matrix unless the pixels are
// evenly spaced.
Matrix pixel_rows(const Tensor& tensor) {
  Matrix rows{tensor.data,
              tensor.dtype,
              0,
              tensor.stride_from_end(tensor.rank() - 2),
              {tensor.stride_from_end(tensor.rank() - 1), 0}};
  int64_t pixels = 1;
  for (int axis = tensor.rank() - 1; axis >= 2; pixels *= tensor.shape[axis--]) {
    if (tensor.shape[axis] == 1) continue;
    if (pixels == 1) rows.row_stride = tensor.strides[axis];
    if (tensor.strides[axis] != pixels * rows.row_stride) return {};
  }
  return rows;
}

void lower_group(const Arguments& arguments, Program& program) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& out = *arguments.out();
  const int64_t groups = arguments.integer(kGroups);
  GroupNormProblem problem{.images = x.shape[0],
                           .pixels = 1,
                           .groups = groups,
                           .channels = x.shape[1] / groups,
                           .epsilon = epsilon_of(arguments),
                           .activation = {arguments.choice<ActivationKind>(kActivation)},
                           .x = pixel_rows(x),
                           .weight = optional_matrix(arguments.inputs[kWeight]),
                           .bias = optional_matrix(arguments.inputs[kBias]),
                           .out = pixel_rows(out)};
  for (int axis = 2; axis < x.rank(); ++axis) problem.pixels *= x.shape[axis];
  if (problem.x.present() && problem.out.present()) return program.add(problem);

  const Tensor dense = program.temporary(x.shape, x.dtype);
  const auto copy = [&](const Tensor& from, const Tensor& to) {
    lower_rows({.statistic = RowStatistic::kNone}, {&from, &to}, program);
  };
  const bool copies_out = !problem.out.present();
  if (!problem.x.present()) {
    copy(x, dense);
    problem.x = pixel_rows(dense);
  }
  if (copies_out) problem.out = pixel_rows(dense);
  program.add(problem);
  if (copies_out) copy(dense, out);
}

const Registered kLayerNorm({.name = "layer_norm",
                             .inputs = kAffineInputs,
                             .attributes = kLayerAttributes,
                             .check = check_layer,
                             .infer = infer_layer,
                             .lower = lower_layer});

const Registered kRmsNorm({.name = "rms_norm",
                           .inputs = kRmsInputs,
                           .attributes = kRmsAttributes,
                           .results = kRmsResults,
                           .check = check_rms,
                           .infer = infer_rms,
                           .lower = lower_rms});

const Registered kGroupNorm({.name = "group_norm",
                             .inputs = kAffineInputs,
                             .attributes = kGroupAttributes,
                             .check = check_group,
                             .infer = infer_group,
                             .lower = lower_group});

}  // namespace

float checked_epsilon(double epsilon) {
  if (epsilon >= 0 && epsilon <= std::numeric_limits<float>::max()) return static_cast<float>(epsilon);
  fail(Failure::kInvalidValue, "eps is ", epsilon, ", but must be finite and not negative");
}

void lower_rows(RowNormProblem problem, const NormRows& rows, Program& program) {
  constexpr int kArrays = 5;
  const std::array<const Tensor*, kArrays> tensors = {rows.x, rows.out, rows.residual, rows.sum,
                                                      rows.out_scales};
  const std::array matrices = {&problem.x, &problem.out, &problem.residual, &problem.sum,
                               &problem.out_scales};
  Axes<kArrays> axes;
  for (int from_end = 1; from_end < rows.x->rank(); ++from_end) {
    Axis<kArrays> axis{rows.x->size_from_end(from_end), {}};
    for (int i = 0; i < kArrays; ++i)
      axis.strides[i] = tensors[i] != nullptr ? tensors[i]->stride_from_end(from_end) : 0;
    axes.add(axis);
  }
  const Axis<kArrays> longest = axes.take_best([](const Axis<kArrays>& axis) { return axis.size; });
  problem.rows = longest.size;
  problem.columns = rows.x->size_from_end(0);
  axes.for_each_batch([&](const Batch<kArrays>& batch) {
    problem.batch_sizes = batch.sizes();
    for (int i = 0; i < kArrays; ++i) {
      *matrices[i] = optional_matrix(tensors[i]);
      matrices[i]->row_stride = longest.strides[i];
      batch.place(i, *matrices[i]);
    }
    program.add(problem);
  });
}

}  // namespace ridgeline
