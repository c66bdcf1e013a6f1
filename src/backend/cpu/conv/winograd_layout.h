// Winograd's F(4x4, 3x3): its sizes, and how transformed filters are stored.
#pragma once

#include "core/arithmetic.h"
#include "core/tensor.h"

namespace ridgeline::winograd {

inline constexpr int kTile = 4;   // Outputs along each side.
inline constexpr int kPatch = 6;  // The inputs that they depend on.
inline constexpr int kPoints = kPatch * kPatch;
inline constexpr int kPanelFilters = 32;
inline constexpr int kSlabChannels = 64;
inline constexpr int kLeastUsefulChannels =
    16;  // And filters. With fewer, the transforms cost what is saved.
inline constexpr int kBlockFloats = kPoints * kSlabChannels * kPanelFilters;

// Dense fp32, in the order in which it is read, and the same on every CPU. What lies past the last filter or
// channel is zero.
inline Dims transformed_shape(int64_t filters, int64_t channels) {
  Dims shape;
  for (const int64_t size : {ceil_div(filters, kPanelFilters), ceil_div(channels, kSlabChannels),
                             int64_t{kPoints}, int64_t{kSlabChannels}, int64_t{kPanelFilters}})
    shape.push_back(size);
  return shape;
}

}  // namespace ridgeline::winograd
