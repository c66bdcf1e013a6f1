// PTX arithmetic on two packed 16-bit values.
#pragma once

#include "core/dtype.h"

namespace ridgeline::ptx {

inline constexpr uint32_t kBothHalves = 0x00010001;

// Returns x * factor + addend, rounded once.
template <Dtype kDtype>
RL_DEVICE uint32_t multiply_add_pairs(uint32_t x, uint32_t factor, uint32_t addend) {
  static_assert(size_of(kDtype) == 2);
  if constexpr (kDtype == Dtype::kBfloat16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(factor), "r"(addend));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(factor), "r"(addend));
  }
  return x;
}

}  // namespace ridgeline::ptx
