// Loads from global memory, with hints.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace ridgeline::ptx {

RL_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Also brings the rest of the 128-byte line into L2.
template <int kBytes>
RL_DEVICE uint32_t load_with_its_line(const void* address) {
  uint32_t bits = 0;
  if constexpr (kBytes == 1) {
    asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  } else {
    asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

}  // namespace ridgeline::ptx
