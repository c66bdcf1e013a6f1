// What operations on [images, channels, ...] share.
#pragma once

#include "ops/gemm/layer.h"

namespace ridgeline::images {

// The activations of layer::kActivations that are not gated.
inline constexpr std::span<const std::string_view> kActivations(layer::kActivations.data(),
                                                                static_cast<size_t>(ActivationKind::kSwiglu));

// Whether neighbouring channels lie closer together than neighbouring pixels.
bool is_channels_last(const Tensor& tensor, int channel_axis);

AxisOrder channels_last_order(int rank, int channel_axis);

}  // namespace ridgeline::images
