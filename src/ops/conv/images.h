// What operations on [images, channels, ...] share.
#pragma once

#include "dispatch/program.h"
#include "ops/gemm/layer.h"

namespace ridgeline::images {

// The activations of layer::kActivations that are not gated.
inline constexpr std::span<const std::string_view> kActivations(layer::kActivations.data(),
                                                                static_cast<size_t>(ActivationKind::kSwiglu));

// In the order of ConvAlgorithm.
inline constexpr std::array<std::string_view, 3> kAlgorithms = {"auto", "direct", "winograd"};

// These are linear's activations, at the same indices, with the gated ones blanked out.
inline constexpr auto kConvActivations = [] {
  std::array<std::string_view, layer::kAddRelu + 1> names;
  std::copy_n(layer::kLinearActivations.begin(), names.size(), names.begin());
  for (size_t gated = kActivations.size(); gated < layer::kAddRelu; ++gated) names[gated] = "";
  return names;
}();

enum FromEnd : uint8_t { kW, kH, kChannel, kImage };

// Whether neighbouring channels lie closer together than neighbouring pixels.
bool is_channels_last(const Tensor& tensor, int channel_axis);

AxisOrder channels_last_order(int rank, int channel_axis);

// Views [..., C, H, W] as a convolution's problem does. A null tensor gives an absent matrix.
Matrix images_of(const Tensor* tensor);

void check_bias(const Tensor& bias, int64_t images, int64_t filters);

// `activation` indexes kConvActivations.
Epilogue epilogue_of(int activation, const Tensor* bias, const Tensor* residual);

// Copies filters into the workspace, each times its gain if there is one.
Tensor channels_last_copy(const Tensor& weight, const Tensor* gain, Program& program);

// A 1x1 convolution is a linear layer on each pixel, which can read every layout in place.
bool is_pointwise(const ConvProblem& problem);

struct PointwiseArrays {
  const Tensor& x;
  const Tensor& weight;
  const Tensor& out;
  const Tensor* residual;
  const Tensor* gain;
};

// Adds its GEMMs and returns true, unless the back end cannot apply the gain.
bool lower_pointwise(const PointwiseArrays& arrays, const Epilogue& epilogue, Program& program);

}  // namespace ridgeline::images
