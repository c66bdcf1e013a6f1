// conv2d: activation(convolution(x, weight) * gain + bias) + residual; and the transform that `prepare`
// applies.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/conv/images.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/norm/norm.h"

namespace ridgeline {
namespace {

using namespace images;

enum Input : uint8_t { kX, kWeight, kBias, kResidual, kTransformed, kGain };
constexpr InputSpec kInputs[] = {{.name = "x", .autocast = true},
                                 {.name = "weight", .autocast = true, .is_weight = true},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .may_be_out = true},
                                 {.name = "transformed", .optional = true, .derived_from = "weight"},
                                 {.name = "gain", .optional = true}};

// The first three are pairs, for H and then W.
enum Attribute : uint8_t {
  kStride,
  kPadding,
  kDilation,
  kSamePadding,
  kGroups,
  kUpsample,
  kActivation,
  kAlgorithm
};
constexpr AttributeSpec kAttributes[] = {AttributeSpec::integers("stride"),
                                         AttributeSpec::integers("padding"),
                                         AttributeSpec::integers("dilation"),
                                         AttributeSpec::flag("same_padding"),
                                         AttributeSpec::integer("groups"),
                                         AttributeSpec::integer("upsample"),
                                         AttributeSpec::choice("activation", kConvActivations),
                                         AttributeSpec::choice("algorithm", kAlgorithms)};

int64_t checked_setting(const Arguments& arguments, Attribute pair, FromEnd axis) {
  return checked_count(kAttributes[pair].name, arguments.pair(pair)[axis == kW ? 1 : 0],
                       pair == kPadding ? 0 : 1);
}

int64_t checked_upsample(const Arguments& arguments) {
  return checked_count("upsample", arguments.integer(kUpsample), 1);
}

// How many positions the filter fits into at a stride of 1, along H or W.
Size window_positions(const Arguments& arguments, FromEnd axis) {
  const Size input = size_from_end(*arguments.inputs[kX], axis) * checked_upsample(arguments);
  if (arguments.flag(kSamePadding)) return input;
  const Size reach =
      (size_from_end(*arguments.inputs[kWeight], axis) - 1) * checked_setting(arguments, kDilation, axis);
  return input + 2 * checked_setting(arguments, kPadding, axis) - reach;
}

Size output_size(const Arguments& arguments, FromEnd axis) {
  return (window_positions(arguments, axis) - 1) / checked_setting(arguments, kStride, axis) + 1;
}

WindowAxis axis_of(const Arguments& arguments, FromEnd which) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.size_from_end(which) > INT32_MAX)
    fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but its height and width must be under 2^31");
  WindowAxis axis{.input = x.size_from_end(which) * checked_upsample(arguments),
                  .output = output_size(arguments, which).value(),
                  .filter_size = arguments.inputs[kWeight]->size_from_end(which),
                  .stride = checked_setting(arguments, kStride, which),
                  .padding = checked_setting(arguments, kPadding, which),
                  .dilation = checked_setting(arguments, kDilation, which)};
  const int64_t reach = (axis.filter_size - 1) * axis.dilation;
  if (arguments.flag(kSamePadding)) {
    if (axis.stride != 1)
      fail(Failure::kInvalidValue, "stride is ", axis.stride, ", but with padding 'same' must be 1");
    axis.padding = reach / 2;
  }
  if (window_positions(arguments, which) < 1) {
    fail(Failure::kInvalidValue, "x has shape ", x.shape,
         ", but with its padding must be at least as large as a filter, which spans ", reach + 1);
  }
  if (axis.filter_size == 1) axis.dilation = 1;
  return axis;
}

Windows checked_windows(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() != 3 && x.rank() != 4)
    fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [N, C, H, W] or [C, H, W]");
  const int64_t groups = checked_count("groups", arguments.integer(kGroups), 1);
  const int64_t channels = x.size_from_end(kChannel) / groups;
  if (channels * groups != x.size_from_end(kChannel))
    fail(Failure::kInvalidValue, "groups is ", groups, ", but must divide the channels of x, of shape ",
         x.shape);
  if (weight.rank() != 4 || weight.shape[1] != channels || weight.shape[0] % groups != 0 ||
      weight.shape[2] == 0 || weight.shape[3] == 0) {
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape, ", but must be [a multiple of ", groups,
         ", ", channels, ", 1 or more, 1 or more] for x of shape ", x.shape);
  }
  if (static_cast<double>(std::max<int64_t>(channels, 1)) * static_cast<double>(weight.shape[2]) *
          static_cast<double>(weight.shape[3]) >
      INT32_MAX)
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape,
         ", but a filter must have under 2^31 values");
  return {
      x.size_from_end(kImage), groups,       channels, checked_upsample(arguments), axis_of(arguments, kH),
      axis_of(arguments, kW),  images_of(&x)};
}

// Each back end has a Winograd convolution of its own, and so its own layout of the transformed filters.
std::optional<TransformedFilters> transformed_filters(const Tensor& weight) {
  return required_backend(weight.device)
      .transformed_filters(size_from_end(weight, kImage), size_from_end(weight, kChannel), weight.dtype);
}

bool is_dense_and_aligned(const Tensor& tensor) {
  const Dims dense = contiguous_strides(tensor.shape);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != dense[axis]) return false;
  }
  const int alignment = tensor.device.kind == DeviceKind::kCpu ? size_of(tensor.dtype) : kPlannedAlignment;
  return reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
}

ConvAlgorithm algorithm_of(const Arguments& arguments) { return arguments.choice<ConvAlgorithm>(kAlgorithm); }

ResultTypes infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  ResultType type{sizes_of(x, 3), x.dtype};
  const int channel_axis = type.shape.size();
  for (const Size size :
       {size_from_end(weight, kImage), output_size(arguments, kH), output_size(arguments, kW)})
    type.shape.push_back(size);
  if (images::is_channels_last(x, channel_axis) || images::is_channels_last(weight, 1))
    type.order = images::channels_last_order(type.shape.size(), channel_axis);
  return {type};
}

void check(const Arguments& arguments) {
  const Windows windows = checked_windows(arguments);
  check_operand_dtypes(arguments, kX, kWeight);
  if (const Tensor* bias = arguments.inputs[kBias])
    check_bias(*bias, windows.images, arguments.inputs[kWeight]->shape[0]);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, as_dims(infer(arguments)[0].shape));
  if (const Tensor* gain = arguments.inputs[kGain])
    check_shape("gain", *gain, {arguments.inputs[kWeight]->shape[0]});
  if (algorithm_of(arguments) == ConvAlgorithm::kWinograd && !windows.suit_winograd())
    fail(Failure::kInvalidValue,
         "algorithm is 'winograd', but that needs 3x3 filters, and a stride and dilation of 1");
}

// C options are zero-initialised, so in them 0 stands for 1.
void adapt_c_fields(CFields& fields) {
  const auto make_one = [](int64_t& value) { value = value == 0 ? 1 : value; };
  for (const std::string_view name : {"stride", "dilation"})
    std::ranges::for_each(fields.at<Integers>(name), make_one);
  for (const std::string_view name : {"groups", "upsample"}) make_one(fields.at<int64_t>(name));
}

// A patch embedding has wide windows that do not overlap, over a few channels. Where each row of a window is
// contiguous in x and in the weight, it counts as one pixel of many channels, which is copied with little
// arithmetic.
void merge_rows_of_patches(ConvProblem& problem) {
  constexpr int kVector = 8;
  Windows& windows = problem.windows;
  const WindowAxis along_w = windows.along_w;
  const auto has_dense_rows = [&](const Matrix& images) {
    return images.column_stride == 1 && images.row_stride == windows.channels;
  };
  const int64_t merged = windows.channels * along_w.filter_size;
  if (along_w.filter_size < kVector || along_w.stride != along_w.filter_size || along_w.dilation != 1 ||
      along_w.padding != 0 || windows.groups != 1 || windows.upsample != 1 ||
      windows.channels % kVector == 0 || (merged % kVector != 0 && merged < 4 * kVector) ||
      !has_dense_rows(windows.x) || !has_dense_rows(problem.weight))
    return;
  windows.channels = windows.x.row_stride = problem.weight.row_stride = merged;
  windows.along_w = {.input = along_w.output, .output = along_w.output};
}

// Adds the convolution and returns true, unless the back end cannot apply its gain.
bool try_lower(const Arguments& arguments, Program& program) {
  const auto& inputs = arguments.inputs;
  const Tensor& weight = *inputs[kWeight];
  const Windows windows = checked_windows(arguments);
  ConvProblem problem{
      .windows = windows,
      .filters = weight.shape[0] / windows.groups,
      .weight = images_of(&weight),
      .weight_pdl_safe = weight.constant,
      .algorithm = algorithm_of(arguments),
      .out = images_of(arguments.out()),
      .epilogue = epilogue_of(arguments.choice(kActivation), inputs[kBias], inputs[kResidual])};
  Epilogue& epilogue = problem.epilogue;
  epilogue.scale = optional_matrix(inputs[kGain]);
  epilogue.scale_comes_first = inputs[kGain] != nullptr;
  if (is_pointwise(problem))
    return lower_pointwise({*inputs[kX], weight, *arguments.out(), inputs[kResidual], inputs[kGain]},
                           epilogue, program);

  // The transformed filters only save time, so an array that does not fit this back end is ignored.
  const Tensor* transformed = inputs[kTransformed];
  if (transformed != nullptr && windows.groups == 1 && is_dense_and_aligned(*transformed)) {
    const auto needed = transformed_filters(weight);
    if (needed && transformed->shape == as_dims(needed->shape) && transformed->dtype == needed->dtype)
      problem.transformed = transformed->data;
  }
  merge_rows_of_patches(problem);
  if (inputs[kGain] != nullptr && !program.fuses(problem)) return false;
  program.add(problem);
  return true;
}

void lower(const Arguments& arguments, Program& program) {
  if (try_lower(arguments, program)) return;
  const Tensor scaled = channels_last_copy(*arguments.inputs[kWeight], arguments.inputs[kGain], program);
  Arguments without_gain = arguments;
  without_gain.inputs[kWeight] = &scaled;
  without_gain.inputs[kGain] = without_gain.inputs[kTransformed] = nullptr;
  try_lower(without_gain, program);
}

constexpr InputSpec kTransformInputs[] = {{.name = "weight"}};

void check_transform(const Arguments& arguments) {
  const Tensor& weight = *arguments.inputs[0];
  if (weight.rank() != 4 || weight.shape[2] != 3 || weight.shape[3] != 3)
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape,
         ", but must be [filters, channels, 3, 3]");
}

ResultTypes infer_transformed(const Arguments& arguments) {
  const Tensor& weight = *arguments.inputs[0];
  if (const auto transformed = transformed_filters(weight)) return {{transformed->shape, transformed->dtype}};
  fail(Failure::kInvalidValue, "weight is ", name_of(weight.dtype), ", for which ", weight.device,
       " has no Winograd convolution");
}

void lower_transform(const Arguments& arguments, Program& program) {
  const Tensor& weight = *arguments.inputs[0];
  if (!is_dense_and_aligned(*arguments.out())) fail(Failure::kInvalidValue, "out must be dense and aligned");
  program.add(TransformProblem{weight.shape[0], weight.shape[1], images_of(&weight), arguments.out()->data});
}

const Registered kConv2d({.name = "conv2d",
                          .inputs = kInputs,
                          .attributes = kAttributes,
                          .check = check,
                          .infer = infer,
                          .lower = lower,
                          .adapt_c_fields = adapt_c_fields,
                          .weight = {WeightSpec::kFilters, "[filters, channels, height, width]", 4, 4}});

const Registered kTransformFilters({.name = "transform_filters",
                                    .inputs = kTransformInputs,
                                    .attributes = {},
                                    .check = check_transform,
                                    .infer = infer_transformed,
                                    .lower = lower_transform});

}  // namespace
}  // namespace ridgeline
