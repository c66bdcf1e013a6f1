// Reductions over a warp that attention's masks need.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace ridgeline::gpu {

RL_DEVICE uint64_t or_of_lanes(uint64_t bits) {
  return __reduce_or_sync(~0U, static_cast<uint32_t>(bits)) |
         uint64_t{__reduce_or_sync(~0U, static_cast<uint32_t>(bits >> 32))} << 32;
}

}  // namespace ridgeline::gpu
