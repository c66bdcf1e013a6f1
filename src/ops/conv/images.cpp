#include "ops/conv/images.h"

#include "core/error.h"
#include "ops/norm/norm.h"

namespace ridgeline::images {
namespace {

// The same array with its channels as the last axis. They are the first of the last `axes`.
Tensor as_pixels(Tensor tensor, int axes) {
  while (tensor.rank() < axes) tensor.insert_unit_axis(0);
  for (Dims* dims : {&tensor.shape, &tensor.strides}) dims->push_back(dims->remove(dims->size() - axes));
  return tensor;
}

}  // namespace

bool is_channels_last(const Tensor& tensor, int channel_axis) {
  const int channels = tensor.rank() - 1 - channel_axis;  // From the end.
  if (channel_axis < 0 || channels < 0 || size_from_end(tensor, channels) < 2) return false;
  for (int axis = 0; axis < channels; ++axis) {
    if (!(size_from_end(tensor, axis) < 2))
      return step_from_end(tensor, channels) < step_from_end(tensor, axis);
  }
  return false;
}

AxisOrder channels_last_order(int rank, int channel_axis) {
  AxisOrder order;
  for (int axis = 0; axis < rank; ++axis) {
    if (axis != channel_axis) order.push_back(axis);
  }
  order.push_back(channel_axis);
  return order;
}

Matrix images_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {tensor->data,
          tensor->dtype,
          tensor->stride_from_end(kW),
          tensor->stride_from_end(kChannel),
          {tensor->stride_from_end(kImage), tensor->stride_from_end(kH)}};
}

void check_bias(const Tensor& bias, int64_t images, int64_t filters) {
  if (bias.shape == Dims{filters} || bias.shape == Dims{1, filters} || bias.shape == Dims{images, filters})
    return;
  fail(Failure::kInvalidValue, "bias has shape ", bias.shape, ", but must be [", filters, "], or [", images,
       ", ", filters, "] for one in each image");
}

Epilogue epilogue_of(int activation, const Tensor* bias, const Tensor* residual) {
  Epilogue epilogue{.relu_after_residual = activation == layer::kAddRelu && residual != nullptr,
                    .residual = images_of(residual)};
  if (!epilogue.relu_after_residual)
    epilogue.activation.kind =
        activation == layer::kAddRelu ? ActivationKind::kRelu : static_cast<ActivationKind>(activation);
  if (bias != nullptr)
    epilogue.bias = {bias->data, bias->dtype, 0, bias->stride_from_end(0), {bias->stride_from_end(1), 0}};
  return epilogue;
}

Tensor channels_last_copy(const Tensor& weight, const Tensor* gain, Program& program) {
  const Tensor source = as_pixels(weight, weight.rank() - 1);
  Tensor copy = program.temporary(source.shape, weight.dtype);
  Tensor factors = gain != nullptr ? *gain : Tensor{};
  while (factors.rank() < source.rank()) factors.insert_unit_axis(factors.rank());
  if (!source.empty())
    lower_rows({.statistic = RowStatistic::kNone}, {&source, &copy, gain != nullptr ? &factors : nullptr},
               program);
  for (Dims* dims : {&copy.shape, &copy.strides}) dims->insert(1, dims->remove(dims->size() - 1));
  return copy;
}

bool is_pointwise(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  const auto stays = [](const WindowAxis& axis) {
    return axis.filter_size == 1 && axis.stride == 1 && axis.padding == 0 && axis.output == axis.input;
  };
  return stays(windows.along_h) && stays(windows.along_w) && windows.groups == 1 && windows.upsample == 1 &&
         problem.epilogue.bias.batch_strides.outer == 0;
}

bool lower_pointwise(const PointwiseArrays& arrays, const Epilogue& epilogue, Program& program) {
  const int axes = arrays.weight.rank() - 1;
  const Tensor x = as_pixels(arrays.x, axes);
  Tensor weight = arrays.weight;
  weight.shape = {weight.shape[0], weight.shape[1]};
  weight.strides = {weight.strides[0], weight.strides[1]};
  Gemm gemm({x}, {weight}, as_pixels(arrays.out, axes), nullptr);
  if (arrays.residual != nullptr) gemm.residual = as_pixels(*arrays.residual, axes);
  gemm.epilogue = epilogue;
  if (arrays.gain != nullptr) {
    gemm.scale = *arrays.gain;
    return lower_with_fused_scale(gemm, program);
  }
  lower_gemm(gemm, program);
  return true;
}

}  // namespace ridgeline::images
