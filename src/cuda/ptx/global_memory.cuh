// Loads from global memory, with hints.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace ridgeline::ptx {

// Of 1, 2 or 4 bytes, without a branch. Also brings the rest of the 128-byte line into L2.
RL_DEVICE uint32_t load_with_its_line(const void* address, int bytes) {
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred one, two, four; setp.eq.s32 one, %2, 1; setp.eq.s32 two, %2, 2; setp.eq.s32 four, %2, 4;"
      "@one ld.global.L2::128B.u8 %0, [%1];"
      "@two ld.global.L2::128B.u16 %0, [%1];"
      "@four ld.global.L2::128B.u32 %0, [%1]; }"
      : "+r"(bits)
      : "l"(address), "r"(bytes));
  return bits;
}

}  // namespace ridgeline::ptx
