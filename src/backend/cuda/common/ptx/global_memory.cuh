// PTX that prefetches global memory into L2.
#pragma once

#include "core/host_device.h"

namespace ridgeline::ptx {

RL_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace ridgeline::ptx
