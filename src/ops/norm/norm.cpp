// layer_norm, rms_norm and group_norm.
#include "ops/norm/norm.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "ops/axes.h"
#include "ops/conv/images.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kBias, kResidual };
constexpr InputSpec kAffineInputs[] = {{.name = "x", .may_be_out = true},
                                       {.name = "weight", .optional = true},
                                       {.name = "bias", .optional = true}};
constexpr InputSpec kRmsInputs[] = {kAffineInputs[kX],
                                    kAffineInputs[kWeight],
                                    kAffineInputs[kBias],
                                    {.name = "residual", .optional = true, .may_be_out = true}};

// `out_block` is empty for the format's own block.
enum Attribute : uint8_t {
  kEpsilon,
  kWeightOffset,
  kGroups = kWeightOffset,
  kActivation,
  kOutDtype,
  kOutFormat,
  kOutBlock,
  kEpsilonIsFloor
};
constexpr AttributeSpec kRowAttributes[] = {AttributeSpec::real("eps"),
                                            AttributeSpec::real("weight_offset"),
                                            AttributeSpec::choice("activation", images::kActivations),
                                            AttributeSpec::choice("out_dtype", kOutDtypeChoices),
                                            AttributeSpec::choice("out_format", kOptionalFormats),
                                            AttributeSpec::integers("out_block"),
                                            AttributeSpec::flag("eps_is_floor")};
constexpr AttributeSpec kGroupAttributes[] = {AttributeSpec::real("eps"),
                                              AttributeSpec::integer("num_groups"),
                                              AttributeSpec::choice("activation", images::kActivations)};

constexpr ResultSpec kLayerResults[] = {{.format_attribute = "out_format", .block_attribute = "out_block"}};
constexpr ResultSpec kRmsResults[] = {kLayerResults[0], {.name = "sum", .kind = ArrayKind::kPlain}};

float epsilon_of(const Arguments& arguments) { return checked_epsilon(arguments.real(kEpsilon)); }

std::optional<QuantizedSpec> out_spec(const Arguments& arguments) {
  auto spec = optional_spec(arguments.choice(kOutFormat));
  if (spec && !arguments.integers(kOutBlock).empty()) {
    const auto [rows, columns] = arguments.pair(kOutBlock);
    spec->scheme = {spec->scheme.format, rows, columns};
  }
  return spec;
}

void check_rows(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.rank() == 0) fail(Failure::kInvalidValue, "x has shape [], but needs at least one axis");
  epsilon_of(arguments);
  for (const int which : {kWeight, kBias, kResidual}) {
    if (const Tensor* term = arguments.inputs[which])
      check_broadcasts_to(kRmsInputs[which].name, *term, x.shape);
  }
  if (const auto spec = out_spec(arguments)) {
    if (arguments.choice(kOutDtype) != 0)
      fail(Failure::kInvalidValue, "out_dtype and out_format are both given, but only one may be");
    check_quantizable("the result", x.shape, spec->scheme);
  } else if (!arguments.integers(kOutBlock).empty()) {
    fail(Failure::kInvalidValue, "out_block is given, but out_format is not");
  }
}

ResultTypes infer_rows(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  ResultTypes types{
      {sizes_of(x), result_dtype(arguments, arguments.choice(kOutDtype), x.dtype), out_spec(arguments)}};
  if (const Tensor* residual = arguments.inputs[kResidual])
    types.push_back({sizes_of(x), residual->dtype == x.dtype ? x.dtype : Dtype::kFloat32});
  return types;
}

// Adds the problems if they can quantise their own result, and returns whether it did.
bool lower_quantizing(RowNormProblem problem, NormRows rows, Program& program) {
  const Scheme& scheme = rows.out->parts->scheme;
  if (rows.out->dtype != Dtype::kFloat8E4m3 || scheme.block_rows != 1 || rows.out->empty()) return false;
  rows.out_scales = &rows.out->parts->scales;
  problem.scales_whole_rows = scheme.block_columns != RowNormProblem::kScaleColumns;
  const std::vector<RowNormProblem> problems = problems_of(problem, rows);
  const auto fuses = [&](const RowNormProblem& each) {
    return rows.out_scales->size_from_end(0) == 1 && program.fuses(each);
  };
  if (problem.scales_whole_rows && !std::ranges::all_of(problems, fuses)) return false;
  for (const RowNormProblem& each : problems) program.add(each);
  return true;
}

template <RowStatistic kStatistic>
void lower_norm(const Arguments& arguments, Program& program) {
  const auto& inputs = arguments.inputs;
  const Tensor& out = *arguments.out();
  RowNormProblem problem{.statistic = kStatistic,
                         .weight_offset = static_cast<float>(arguments.real(kWeightOffset)),
                         .activation = {arguments.choice<ActivationKind>(kActivation)}};
  (arguments.flag(kEpsilonIsFloor) ? problem.least_variance : problem.epsilon) = epsilon_of(arguments);
  NormRows rows{inputs[kX], &out, inputs[kWeight], inputs[kBias], inputs[kResidual], arguments.results[1]};
  if (out.parts == nullptr) return lower_rows(problem, rows, program);
  if (lower_quantizing(problem, rows, program)) return;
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
  epsilon_of(arguments);
  for (const int which : {kWeight, kBias}) {
    const Tensor* factor = arguments.inputs[which];
    if (factor == nullptr || factor->shape == Dims{x.shape[1]}) continue;
    fail(Failure::kInvalidValue, kAffineInputs[which].name, " has shape ", factor->shape, ", but must be [",
         x.shape[1], "] for x of shape ", x.shape);
  }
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
                             .attributes = kRowAttributes,
                             .results = kLayerResults,
                             .check = check_rows,
                             .infer = infer_rows,
                             .lower = lower_norm<RowStatistic::kVariance>});

const Registered kRmsNorm({.name = "rms_norm",
                           .inputs = kRmsInputs,
                           .attributes = kRowAttributes,
                           .results = kRmsResults,
                           .check = check_rows,
                           .infer = infer_rows,
                           .lower = lower_norm<RowStatistic::kMeanSquare>});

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

std::vector<RowNormProblem> problems_of(RowNormProblem problem, const NormRows& rows) {
  constexpr int kArrays = 7;
  const std::array<const Tensor*, kArrays> tensors = {rows.x,        rows.out, rows.weight,    rows.bias,
                                                      rows.residual, rows.sum, rows.out_scales};
  const std::array matrices = {&problem.x,        &problem.out, &problem.weight,    &problem.bias,
                               &problem.residual, &problem.sum, &problem.out_scales};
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
  std::vector<RowNormProblem> problems;
  axes.for_each_batch([&](const Batch<kArrays>& batch) {
    problem.batch_sizes = batch.sizes();
    for (int i = 0; i < kArrays; ++i) {
      *matrices[i] = optional_matrix(tensors[i]);
      matrices[i]->row_stride = longest.strides[i];
      batch.place(i, *matrices[i]);
    }
    problems.push_back(problem);
  });
  return problems;
}

void lower_rows(const RowNormProblem& problem, const NormRows& rows, Program& program) {
  for (const RowNormProblem& each : problems_of(problem, rows)) program.add(each);
}

}  // namespace ridgeline
