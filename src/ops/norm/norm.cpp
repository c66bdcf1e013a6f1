// layer_norm, rms_norm and group_norm.
#include <cfloat>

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
constexpr AttributeSpec kLayerAttributes[] = {{"eps"}};
constexpr AttributeSpec kRmsAttributes[] = {{"eps"}, {"out_format", kOptionalFormats}};
constexpr AttributeSpec kGroupAttributes[] = {{"eps"}, {"num_groups"}, {"activation", images::kActivations}};

float epsilon_of(const Arguments& arguments) {
  const double epsilon = arguments.attributes[kEpsilon].number;
  if (epsilon >= 0 && epsilon <= FLT_MAX) return static_cast<float>(epsilon);
  fail(Failure::kInvalidValue, "eps is ", epsilon, ", but must be finite and not negative");
}

// The weight, and as many inputs in all, have one value for each index along that axis of x.
ResultSpec check_factors(const Arguments& arguments, int axis, int factors) {
  const Tensor& x = *arguments.inputs[kX];
  if (axis < 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  epsilon_of(arguments);
  for (int which = kWeight; which < kWeight + factors; ++which) {
    const Tensor* factor = arguments.inputs[which];
    if (factor == nullptr || factor->shape == Dims{x.shape[axis]}) continue;
    fail(Failure::kInvalidValue, kAffineInputs[which].name, " has shape ", factor->shape, ", but must be [",
         x.shape[axis], "] for x of shape ", x.shape);
  }
  return {x.shape, x.dtype, x.device};
}

Matrix optional_matrix(const Tensor* tensor) { return tensor != nullptr ? matrix_of(*tensor) : Matrix{}; }

// All but x and out may be null.
struct Rows {
  const Tensor* x;
  const Tensor* out;
  const Tensor* residual = nullptr;
  const Tensor* sum = nullptr;
  const Tensor* out_scales = nullptr;
};

// Gives `problem` its sizes and these arrays.
void lower_rows(RowNormProblem problem, const Rows& rows, Program& program) {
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

ResultSpec infer_layer(const Arguments& arguments) {
  return check_factors(arguments, arguments.inputs[kX]->rank() - 1, 2);
}

void lower_layer(const Arguments& arguments, Program& program) {
  lower_rows({.epsilon = epsilon_of(arguments),
              .weight = optional_matrix(arguments.inputs[kWeight]),
              .bias = optional_matrix(arguments.inputs[kBias])},
             {arguments.inputs[kX], arguments.out}, program);
}

ResultSpec infer_rms(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  ResultSpec result = check_factors(arguments, x.rank() - 1, 1);
  if (const Tensor* residual = arguments.inputs[kResidual]) {
    check_broadcasts_to("residual", *residual, x.shape);
    result.second = {x.shape, residual->dtype == x.dtype ? x.dtype : Dtype::kFloat32};
  }
  if (const auto spec = optional_spec(arguments.attributes[kOutFormat].choice)) {
    part_specs("the result", x.shape, *spec);
    result.dtype = spec->scheme.spec().values;
    result.quantized = spec;
  }
  return result;
}

void lower_rms(const Arguments& arguments, Program& program) {
  const Tensor& out = *arguments.out;
  const RowNormProblem problem{.statistic = RowStatistic::kMeanSquare,
                               .epsilon = epsilon_of(arguments),
                               .weight = optional_matrix(arguments.inputs[kWeight])};
  Rows rows{arguments.inputs[kX], &out, arguments.inputs[kResidual], arguments.second};
  if (rows.residual != nullptr && rows.sum == nullptr)
    fail(Failure::kInvalidType, "sum is missing, but with a residual must be an array");
  if (out.parts == nullptr) return lower_rows(problem, rows, program);
  if (out.dtype == Dtype::kFloat8E4m3 && !out.empty()) {
    rows.out_scales = &out.parts->scales;
    return lower_rows(problem, rows, program);
  }
  const Tensor unrounded = program.temporary({out.shape, Dtype::kFloat32});
  rows.out = &unrounded;
  if (!out.empty()) lower_rows(problem, rows, program);
  lower_quantize(unrounded, out, {}, program);
}

ResultSpec infer_group(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.rank() < 2) fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [N, C, ...]");
  if (const int64_t groups = images::count_of("num_groups", arguments.attributes[kGroups], 1);
      x.shape[1] % groups != 0)
    fail(Failure::kInvalidValue, "num_groups is ", groups, ", but must divide the channels of x, of shape ",
         x.shape);
  ResultSpec result = check_factors(arguments, 1, 2);
  if (images::is_channels_last(x, 1)) result.strides = images::channels_last_strides(x.shape, 1);
  return result;
}

// With a row for each pixel. Absent unless they are evenly spaced.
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
  const Tensor& out = *arguments.out;
  const auto groups = static_cast<int64_t>(arguments.attributes[kGroups].number);
  GroupNormProblem problem{
      .images = x.shape[0],
      .pixels = 1,
      .groups = groups,
      .channels = x.shape[1] / groups,
      .epsilon = epsilon_of(arguments),
      .activation = {static_cast<ActivationKind>(arguments.attributes[kActivation].choice)},
      .x = pixel_rows(x),
      .weight = optional_matrix(arguments.inputs[kWeight]),
      .bias = optional_matrix(arguments.inputs[kBias]),
      .out = pixel_rows(out)};
  for (int axis = 2; axis < x.rank(); ++axis) problem.pixels *= x.shape[axis];
  if (problem.x.present() && problem.out.present()) return program.add(problem);

  const Tensor dense = program.temporary({x.shape, x.dtype});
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

}  // namespace

constinit const Operation kLayerNorm{"layer_norm", kAffineInputs, kLayerAttributes, infer_layer, lower_layer};
constinit const Operation kRmsNorm{"rms_norm", kRmsInputs, kRmsAttributes, infer_rms, lower_rms, "sum"};
constinit const Operation kGroupNorm{"group_norm", kAffineInputs, kGroupAttributes, infer_group, lower_group};

}  // namespace ridgeline
