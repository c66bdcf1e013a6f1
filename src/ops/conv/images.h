// What operations on [images, channels, ...] share.
#pragma once

#include "ops/gemm/layer.h"

namespace ridgeline::images {

// Those of layer::kActivations that are not gated.
inline constexpr std::span<const std::string_view> kActivations(layer::kActivations.data(),
                                                                static_cast<size_t>(ActivationKind::kSwiglu));

// Whether neighbouring channels lie closer together than neighbouring pixels.
bool is_channels_last(const Tensor& tensor, int channel_axis);

Dims channels_last_strides(Dims shape, int channel_axis);

// An attribute that must be a whole number, of at least `least` and under 2^31.
int64_t count_of(std::string_view name, const AttributeValue& value, int64_t least);

}  // namespace ridgeline::images
