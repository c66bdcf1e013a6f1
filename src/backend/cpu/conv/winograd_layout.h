// The sizes of the CPU's Winograd F(4x4, 3x3) convolution, and the layout of its transformed filters.
#pragma once

#include "core/arithmetic.h"
#include "core/tensor.h"

namespace ridgeline::winograd {

inline constexpr int kTile = 4;   // The outputs along each side of a tile.
inline constexpr int kPatch = 6;  // The inputs along each side that those outputs depend on.
inline constexpr int kPoints = kPatch * kPatch;
inline constexpr int kPanelFilters = 32;
inline constexpr int kChannelsPerBlock = 64;
// With fewer channels or filters than this, the transforms cost as much as Winograd saves.
inline constexpr int kMinUsefulChannels = 16;
inline constexpr int kBlockFloats = kPoints * kChannelsPerBlock * kPanelFilters;

// Transformed filters are dense fp32, in the order in which they are read, and the same on every CPU. The
// padding past the last filter or channel is zero.
inline Dims transformed_shape(int64_t filters, int64_t channels) {
  Dims shape;
  for (const int64_t size : {ceil_div(filters, kPanelFilters), ceil_div(channels, kChannelsPerBlock),
                             int64_t{kPoints}, int64_t{kChannelsPerBlock}, int64_t{kPanelFilters}})
    shape.push_back(size);
  return shape;
}

}  // namespace ridgeline::winograd
