// conv2d: activation(convolution(x, weight) + bias) + residual; and the transform that `prepare` applies.
#include "backend/cpu/conv/winograd_layout.h"
#include "backend/cuda/plan/conv/hopper_winograd.h"
#include "core/error.h"
#include "ops/conv/images.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kWeight, kBias, kResidual, kTransformed };
constexpr InputSpec kInputs[] = {{.name = "x"},
                                 {.name = "weight"},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .may_be_out = true},
                                 {.name = "transformed", .optional = true}};

// In the order of ConvAlgorithm.
constexpr std::array<std::string_view, 3> kAlgorithms = {"auto", "direct", "winograd"};

// Those of linear, under the same numbers, without the gated ones.
constexpr auto kActivations = [] {
  auto names = layer::kLinearActivations;
  for (size_t gated = images::kActivations.size(); gated < layer::kAddRelu; ++gated) names[gated] = "";
  return names;
}();

// The first three are pairs: down, and then across.
enum Attribute : uint8_t {
  kStride,
  kPadding = 2,
  kDilation = 4,
  kSamePadding = 6,
  kGroups,
  kUpsample,
  kActivation,
  kAlgorithm
};
constexpr AttributeSpec kAttributes[] = {{"stride_down"},
                                         {"stride_across"},
                                         {"padding_down"},
                                         {"padding_across"},
                                         {"dilation_down"},
                                         {"dilation_across"},
                                         {"same_padding"},
                                         {"groups"},
                                         {"upsample"},
                                         {"activation", kActivations},
                                         {"algorithm", kAlgorithms}};

enum FromEnd : uint8_t { kW, kH, kChannel, kImage };

Matrix images_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {tensor->data,
          tensor->dtype,
          tensor->stride_from_end(kW),
          tensor->stride_from_end(kChannel),
          {tensor->stride_from_end(kImage), tensor->stride_from_end(kH)}};
}

WindowAxis axis_of(const Arguments& arguments, FromEnd which, int64_t upsample) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  const auto of_pair = [&](std::string_view name, Attribute pair, int64_t least) {
    return images::count_of(name, arguments.attributes[pair + (which == kW ? 1 : 0)], least);
  };
  if (x.size_from_end(which) > INT32_MAX)
    fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but its height and width must be under 2^31");
  WindowAxis axis{.input = x.size_from_end(which) * upsample,
                  .filter_size = weight.size_from_end(which),
                  .stride = of_pair("stride", kStride, 1),
                  .padding = of_pair("padding", kPadding, 0),
                  .dilation = of_pair("dilation", kDilation, 1)};
  const int64_t reach = (axis.filter_size - 1) * axis.dilation;
  int64_t both_sides = 2 * axis.padding;
  if (arguments.attributes[kSamePadding].number != 0) {
    if (axis.stride != 1)
      fail(Failure::kInvalidValue, "stride is ", axis.stride, ", but with padding 'same' must be 1");
    axis.padding = reach / 2;
    both_sides = reach;
  }
  if (axis.input + both_sides <= reach) {
    fail(Failure::kInvalidValue, "x has shape ", x.shape,
         ", but with its padding must be at least as large as a filter, which spans ", reach + 1);
  }
  axis.output = (axis.input + both_sides - reach - 1) / axis.stride + 1;
  if (axis.filter_size == 1) axis.dilation = 1;
  return axis;
}

Windows checked_windows(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  if (x.rank() != 3 && x.rank() != 4)
    fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [N, C, H, W] or [C, H, W]");
  const int64_t groups = images::count_of("groups", arguments.attributes[kGroups], 1);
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
  const int64_t upsample = images::count_of("upsample", arguments.attributes[kUpsample], 1);
  return {
      x.size_from_end(kImage),          groups,       channels, upsample, axis_of(arguments, kH, upsample),
      axis_of(arguments, kW, upsample), images_of(&x)};
}

void check_bias(const Tensor& bias, int64_t images, int64_t filters) {
  if (bias.shape == Dims{filters} || bias.shape == Dims{1, filters} || bias.shape == Dims{images, filters})
    return;
  fail(Failure::kInvalidValue, "bias has shape ", bias.shape, ", but must be [", filters, "], or [", images,
       ", ", filters, "] for one in each image");
}

// Each back end has a Winograd convolution of its own.
ResultSpec transformed_spec(const Tensor& weight) {
  const auto [filters, channels] = std::pair(weight.shape[0], weight.shape[1]);
  if (weight.device.kind != DeviceKind::kCpu)
    return {paired::transformed_shape(filters, channels), weight.dtype, weight.device};
  return {winograd::transformed_shape(filters, channels), Dtype::kFloat32, weight.device};
}

bool is_dense_and_aligned(const Tensor& tensor) {
  const Dims dense = contiguous_strides(tensor.shape);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != dense[axis]) return false;
  }
  const int alignment = tensor.device.kind == DeviceKind::kCpu ? size_of(tensor.dtype) : kPlannedAlignment;
  return reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
}

ConvAlgorithm algorithm_of(const Arguments& arguments) {
  return static_cast<ConvAlgorithm>(arguments.attributes[kAlgorithm].choice);
}

ResultSpec infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor& weight = *arguments.inputs[kWeight];
  const Windows windows = checked_windows(arguments);
  ResultSpec result{{weight.shape[0], windows.along_h.output, windows.along_w.output},
                    gemm_dtype("x", x, "weight", weight),
                    x.device};
  if (x.rank() == 4) result.shape.insert(0, windows.images);
  if (const Tensor* bias = arguments.inputs[kBias]) check_bias(*bias, windows.images, weight.shape[0]);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, result.shape);
  if (algorithm_of(arguments) == ConvAlgorithm::kWinograd && !windows.suit_winograd())
    fail(Failure::kInvalidValue,
         "algorithm is 'winograd', but that needs 3x3 filters, and a stride and dilation of 1");
  if (const int channel_axis = x.rank() - 3;
      images::is_channels_last(x, channel_axis) || images::is_channels_last(weight, 1))
    result.strides = images::channels_last_strides(result.shape, channel_axis);
  return result;
}

// As [..., H, W, C].
Tensor as_pixels(Tensor tensor) {
  while (tensor.rank() < 3) tensor.insert_unit_axis(0);
  for (Dims* dims : {&tensor.shape, &tensor.strides}) dims->push_back(dims->remove(dims->size() - 3));
  return tensor;
}

// A linear layer on each pixel, which reads every layout in place.
void lower_pointwise(const Arguments& arguments, const Epilogue& epilogue, Program& program) {
  const Tensor x = as_pixels(*arguments.inputs[kX]);
  Tensor weight = *arguments.inputs[kWeight];
  weight.shape = {weight.shape[0], weight.shape[1]};
  weight.strides = {weight.strides[0], weight.strides[1]};
  Gemm product({x}, {weight}, as_pixels(*arguments.out), nullptr);
  if (const Tensor* residual = arguments.inputs[kResidual]) product.residual = as_pixels(*residual);
  product.epilogue = epilogue;
  lower_gemm(product, program);
}

// A patch embedding has wide windows that do not overlap, over a few channels. Where each row of a window is
// contiguous in x and in the weight, it counts as one pixel of many channels, which is copied in whole
// vectors.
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
      windows.channels % kVector == 0 || merged % kVector != 0 || !has_dense_rows(windows.x) ||
      !has_dense_rows(problem.weight))
    return;
  windows.channels = windows.x.row_stride = problem.weight.row_stride = merged;
  windows.along_w = {.input = along_w.output, .output = along_w.output};
}

Epilogue epilogue_of(const Arguments& arguments) {
  const Tensor* residual = arguments.inputs[kResidual];
  const int choice = arguments.attributes[kActivation].choice;
  if (choice != layer::kAddRelu)
    return {.activation = {static_cast<ActivationKind>(choice)}, .residual = images_of(residual)};
  if (residual == nullptr) return {.activation = {ActivationKind::kRelu}};
  return {.relu_after_residual = true, .residual = images_of(residual)};
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor& weight = *arguments.inputs[kWeight];
  const Windows windows = checked_windows(arguments);
  ConvProblem problem{.windows = windows,
                      .filters = weight.shape[0] / windows.groups,
                      .weight = images_of(&weight),
                      .weight_pdl_safe = weight.constant,
                      .algorithm = algorithm_of(arguments),
                      .out = images_of(arguments.out),
                      .epilogue = epilogue_of(arguments)};
  Matrix& bias = problem.epilogue.bias;
  if (const Tensor* given = arguments.inputs[kBias])
    bias = {given->data, given->dtype, 0, given->stride_from_end(0), {given->stride_from_end(1), 0}};
  const auto stays = [](const WindowAxis& axis) {
    return axis.filter_size == 1 && axis.stride == 1 && axis.padding == 0;
  };
  if (stays(windows.along_h) && stays(windows.along_w) && windows.groups == 1 && windows.upsample == 1 &&
      bias.batch_strides.outer == 0)
    return lower_pointwise(arguments, problem.epilogue, program);

  // It only saves time, so one that does not fit is passed over.
  const Tensor* transformed = arguments.inputs[kTransformed];
  if (transformed != nullptr && windows.groups == 1 && is_dense_and_aligned(*transformed)) {
    const ResultSpec needed = transformed_spec(weight);
    if (transformed->shape == needed.shape && transformed->dtype == needed.dtype)
      problem.transformed = transformed->data;
  }
  merge_rows_of_patches(problem);
  program.add(problem);
}

constexpr InputSpec kTransformInputs[] = {{.name = "weight"}};

ResultSpec infer_transformed(const Arguments& arguments) {
  const Tensor& weight = *arguments.inputs[0];
  if (weight.rank() != 4 || weight.shape[2] != 3 || weight.shape[3] != 3)
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape,
         ", but must be [filters, channels, 3, 3]");
  if (weight.device.kind != DeviceKind::kCpu && weight.dtype == Dtype::kFloat32)
    fail(Failure::kInvalidValue, "weight is float32, but on a GPU must be float16 or bfloat16");
  return transformed_spec(weight);
}

void lower_transform(const Arguments& arguments, Program& program) {
  const Tensor& weight = *arguments.inputs[0];
  if (!is_dense_and_aligned(*arguments.out)) fail(Failure::kInvalidValue, "out must be dense and aligned");
  program.add(TransformProblem{weight.shape[0], weight.shape[1], images_of(&weight), arguments.out->data});
}

}  // namespace

constinit const Operation kConv2d{"conv2d", kInputs, kAttributes, infer, lower};
constinit const Operation kTransformFilters{
    "transform_filters", kTransformInputs, {}, infer_transformed, lower_transform};

}  // namespace ridgeline
