// conv3d: activation(convolution(x, weight) + bias) + residual, over videos.
//
// A video's frames are the images of a convolution's problem. Consecutive frames of the result whose filters
// meet the padding in the same way make one problem, with only the filter's other frames. So padding in time
// is neither stored nor multiplied.
#include <algorithm>
#include <utility>

#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/conv/images.h"

namespace ridgeline {
namespace {

using images::check_bias;

enum Input : uint8_t { kX, kWeight, kBias, kResidual };
constexpr InputSpec kInputs[] = {{.name = "x", .autocast = true},
                                 {.name = "weight", .autocast = true, .is_weight = true},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .may_be_out = true}};

// The lists are for T, H and W.
enum Attribute : uint8_t {
  kStride,
  kPadding,
  kEndPadding,
  kDilation,
  kSamePadding,
  kGroups,
  kActivation,
  kAlgorithm
};
constexpr AttributeSpec kAttributes[] = {AttributeSpec::integers("stride"),
                                         AttributeSpec::integers("padding"),
                                         AttributeSpec::integers("end_padding"),
                                         AttributeSpec::integers("dilation"),
                                         AttributeSpec::flag("same_padding"),
                                         AttributeSpec::integer("groups"),
                                         AttributeSpec::choice("activation", images::kConvActivations),
                                         AttributeSpec::choice("algorithm", images::kAlgorithms)};

enum FromEnd : uint8_t { kW, kH, kT, kChannel, kVideo };

int64_t setting(const Arguments& arguments, Attribute list, FromEnd axis) {
  const Integers& values = arguments.integers(list);
  if (values.size() != 3)
    fail(Failure::kInvalidValue, kAttributes[list].name, " has ", values.size(), " numbers, but must have 3");
  return checked_count(kAttributes[list].name, values[kT - axis],
                       list == kPadding || list == kEndPadding ? 0 : 1);
}

// How many positions the filter fits into at a stride of 1.
Size window_positions(const Arguments& arguments, FromEnd axis) {
  const Size input = size_from_end(*arguments.inputs[kX], axis);
  if (arguments.flag(kSamePadding)) return input;
  const Size reach =
      (size_from_end(*arguments.inputs[kWeight], axis) - 1) * setting(arguments, kDilation, axis);
  return input + setting(arguments, kPadding, axis) + setting(arguments, kEndPadding, axis) - reach;
}

Size output_size(const Arguments& arguments, FromEnd axis) {
  return (window_positions(arguments, axis) - 1) / setting(arguments, kStride, axis) + 1;
}

WindowAxis axis_of(const Arguments& arguments, FromEnd which) {
  WindowAxis axis{.input = arguments.inputs[kX]->size_from_end(which),
                  .output = output_size(arguments, which).value(),
                  .filter_size = arguments.inputs[kWeight]->size_from_end(which),
                  .stride = setting(arguments, kStride, which),
                  .padding = setting(arguments, kPadding, which),
                  .dilation = setting(arguments, kDilation, which)};
  if (arguments.flag(kSamePadding)) axis.padding = (axis.filter_size - 1) * axis.dilation / 2;
  if (axis.filter_size == 1) axis.dilation = 1;
  return axis;
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  ResultType type{sizes_of(x, kVideo), x.dtype};
  const int channel_axis = type.shape.size();
  type.shape.push_back(size_from_end(weight, kVideo));
  for (const FromEnd axis : {kT, kH, kW}) type.shape.push_back(output_size(arguments, axis));
  if (images::is_channels_last(x, channel_axis) || images::is_channels_last(weight, 1))
    type.order = images::channels_last_order(type.shape.size(), channel_axis);
  return {type};
}

void check_axis(const Arguments& arguments, FromEnd which) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.size_from_end(which) > INT32_MAX)
    fail(Failure::kInvalidValue, "x has shape ", x.shape,
         ", but its length, height and width must be under 2^31");
  const WindowAxis axis = axis_of(arguments, which);
  if (arguments.flag(kSamePadding) && axis.stride != 1)
    fail(Failure::kInvalidValue, "stride is ", axis.stride, ", but with padding 'same' must be 1");
  if (window_positions(arguments, which) < 1)
    fail(Failure::kInvalidValue, "x has shape ", x.shape,
         ", but with its padding must be at least as large as a filter, which spans ",
         (axis.filter_size - 1) * axis.dilation + 1);
}

void check(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() != 4 && x.rank() != 5)
    fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [N, C, T, H, W] or [C, T, H, W]");
  const int64_t groups = checked_count("groups", arguments.integer(kGroups), 1);
  const int64_t channels = x.size_from_end(kChannel) / groups;
  if (channels * groups != x.size_from_end(kChannel))
    fail(Failure::kInvalidValue, "groups is ", groups, ", but must divide the channels of x, of shape ",
         x.shape);
  double area = 1;
  for (const FromEnd axis : {kT, kH, kW}) area *= static_cast<double>(weight.size_from_end(axis));
  if (weight.rank() != 5 || weight.shape[1] != channels || weight.shape[0] % groups != 0 || area == 0)
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape, ", but must be [a multiple of ", groups,
         ", ", channels, ", 1 or more, 1 or more, 1 or more] for x of shape ", x.shape);
  if (area * static_cast<double>(std::max<int64_t>(channels, 1)) > INT32_MAX)
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape,
         ", but a filter must have under 2^31 values");
  for (const FromEnd axis : {kT, kH, kW}) check_axis(arguments, axis);
  check_operand_dtypes(arguments, kX, kWeight);
  if (const Tensor* bias = arguments.inputs[kBias])
    check_bias(*bias, x.size_from_end(kVideo), weight.shape[0]);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, as_dims(infer(arguments)[0].shape));
  if (arguments.choice<ConvAlgorithm>(kAlgorithm) == ConvAlgorithm::kWinograd &&
      !Windows{.along_h = axis_of(arguments, kH), .along_w = axis_of(arguments, kW)}.suit_winograd())
    fail(Failure::kInvalidValue,
         "algorithm is 'winograd', but that needs 3x3 frames of filters, and a stride and dilation of 1 in "
         "them");
}

// Views one video's frames, from `first` on, as images.
Matrix frames_of(const Tensor* tensor, int64_t video, int64_t first) {
  if (tensor == nullptr) return {};
  const auto stride = [&](FromEnd axis) { return tensor->stride_from_end(axis); };
  return {tensor->data + (video * stride(kVideo) + first * stride(kT)) * size_of(tensor->dtype),
          tensor->dtype,
          stride(kW),
          stride(kChannel),
          {stride(kT), stride(kH)}};
}

// Whether a filter's rows are evenly spaced through all its frames.
bool has_even_rows(const Tensor& weight) {
  return weight.shape[2] == 1 || weight.shape[3] == 1 ||
         weight.strides[2] == weight.shape[3] * weight.strides[3];
}

// Views each filter's frames, from `first` on, as one tall image.
Matrix filters_of(const Tensor& weight, int64_t first) {
  Matrix filters = frames_of(&weight, 0, first);
  filters.batch_strides = {weight.stride_from_end(kVideo),
                           weight.stride_from_end(weight.shape[3] == 1 ? kT : kH)};
  return filters;
}

// The first of the filter's frames that a frame of the result does not put on padding, and how many there
// are.
std::pair<int64_t, int64_t> frames_read_by(const WindowAxis& time, int64_t frame) {
  const auto frames_before = [&](int64_t position) {
    return std::min(ceil_div(std::max<int64_t>(position - time.position(frame, 0), 0), time.dilation),
                    time.filter_size);
  };
  return {frames_before(0), frames_before(time.input) - frames_before(0)};
}

// Adds the problem for one video's frames of the result from `begin` to `end`, which all read the same frames
// of the filter.
void lower_frames(const Arguments& arguments, ConvProblem problem, const Tensor& weight, int64_t video,
                  std::pair<int64_t, int64_t> range, Program& program) {
  const auto [begin, end] = range;
  const WindowAxis time = axis_of(arguments, kT);
  const auto [first, count] = frames_read_by(time, begin);
  Windows& windows = problem.windows;
  windows.images = end - begin;
  windows.x = frames_of(arguments.inputs[kX], video, count > 0 ? time.position(begin, first) : 0);
  if (count > 1) windows.along_t = {count, time.stride, time.dilation};
  if (count == 1) windows.x.batch_strides.outer *= time.stride;
  if (count == 0) windows.channels = windows.x.batch_strides.outer = 0;
  problem.weight = filters_of(weight, count > 0 ? first : 0);
  problem.out = frames_of(arguments.out(), video, begin);
  problem.epilogue.residual = frames_of(arguments.inputs[kResidual], video, begin);
  Matrix& bias = problem.epilogue.bias;
  if (bias.present()) bias = {bias.address({video}, 0, 0), bias.dtype, 0, bias.column_stride};
  program.add(problem);
}

void lower(const Arguments& arguments, Program& program) {
  const auto& inputs = arguments.inputs;
  const Tensor& given = *inputs[kWeight];
  const int64_t groups = arguments.integer(kGroups);
  const WindowAxis time = axis_of(arguments, kT);
  ConvProblem problem{
      .windows = {.groups = groups,
                  .channels = given.shape[1],
                  .along_h = axis_of(arguments, kH),
                  .along_w = axis_of(arguments, kW)},
      .filters = given.shape[0] / groups,
      .algorithm = arguments.choice<ConvAlgorithm>(kAlgorithm),
      .epilogue = images::epilogue_of(arguments.choice(kActivation), inputs[kBias], inputs[kResidual])};
  if (images::is_pointwise(problem) && time.filter_size == 1 && time.stride == 1 &&
      time.input == time.output) {
    images::lower_pointwise({*inputs[kX], given, *arguments.out(), inputs[kResidual], nullptr},
                            problem.epilogue, program);
    return;
  }
  const Tensor weight = has_even_rows(given) ? given : images::channels_last_copy(given, nullptr, program);
  problem.weight_pdl_safe = weight.constant;
  for (int64_t video = 0; video < inputs[kX]->size_from_end(kVideo); ++video) {
    for (int64_t begin = 0, end = 0; begin < time.output; begin = end) {
      while (end < time.output && frames_read_by(time, end) == frames_read_by(time, begin)) ++end;
      lower_frames(arguments, problem, weight, video, {begin, end}, program);
    }
  }
}

// C options are zero-initialised, so in them 0 stands for 1.
void adapt_c_fields(CFields& fields) {
  const auto make_one = [](int64_t& value) { value = value == 0 ? 1 : value; };
  for (const std::string_view name : {"stride", "dilation"})
    std::ranges::for_each(fields.at<Integers>(name), make_one);
  make_one(fields.at<int64_t>("groups"));
}

const Registered kConv3d({.name = "conv3d",
                          .inputs = kInputs,
                          .attributes = kAttributes,
                          .check = check,
                          .infer = infer,
                          .lower = lower,
                          .adapt_c_fields = adapt_c_fields,
                          .weight = {WeightSpec::kFilters, "[filters, channels, frames, height, width]", 5,
                                     5}});

}  // namespace
}  // namespace ridgeline
