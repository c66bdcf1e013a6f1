// PTX that converts pairs of FP8 values, on sm_89 and later.
#pragma once

#include "core/dtype.h"

namespace ridgeline::ptx {

// Rounds with saturation: a value that is too large becomes the largest finite one.
template <Dtype kDtype>
RL_DEVICE uint16_t round_fp8_pair(float low, float high) {
  uint16_t pair = 0;
  if constexpr (kDtype == Dtype::kFloat8E4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

RL_DEVICE uint32_t upcast_e4m3_pair_to_float16(uint16_t pair) {
  uint32_t halves = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

}  // namespace ridgeline::ptx
