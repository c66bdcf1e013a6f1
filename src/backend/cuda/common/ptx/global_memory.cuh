// PTX that prefetches global memory, or loads it with cache hints.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"

namespace ridgeline::ptx {

RL_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Loads a value whose line L2 should give up first, so that it does not push out lines that are yet to be
// read.
template <class Bits>
RL_DEVICE Bits load_evict_first(const std::byte* address) {
  return __ldcs(reinterpret_cast<const Bits*>(address));
}

// Loads aligned words that no thread of this SM will read again, so they bypass L1.
RL_DEVICE void load_once(const std::byte* address, uint32_t (&words)[2]) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "l"(address));
}
RL_DEVICE void load_once(const std::byte* address, uint32_t (&words)[4]) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

}  // namespace ridgeline::ptx
