// Arithmetic that maps to single instructions.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::ptx {

// The special-function unit, for core/activation.h. Flushing subnormals saves three instructions a call, and
// the activations only ever add these results to, or scale them against, much larger numbers.
struct FastMath {
  RL_DEVICE static float exp2(float x) {
    float result = 0;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
  RL_DEVICE static float reciprocal(float x) {
    float result = 0;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
  RL_DEVICE static float at_least(float x, float bound) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
  }
  RL_DEVICE static float at_most(float x, float bound) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
  }
};

template <Dtype kDtype>
RL_DEVICE uint32_t round_pair(float low, float high) {
  static_assert(size_of(kDtype) == 2);
  uint32_t pair = 0;
  if constexpr (kDtype == Dtype::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

}  // namespace ridgeline::ptx
