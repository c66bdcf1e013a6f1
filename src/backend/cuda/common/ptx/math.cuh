// Arithmetic that maps to single PTX instructions.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::ptx {

// The special-function unit's approximations, for core/activation.h. Flushing subnormals saves three
// instructions a call, and the activations only ever add these results to, or scale them against, much larger
// numbers.
struct FastMath {
  RL_DEVICE static float exp2(float x) {
    float result = 0;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
  RL_DEVICE static float log2(float x) {
    float result = 0;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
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

// The correctly rounded sequence that nvcc emits for sqrtf, without its branch for arguments that are not
// normal.
struct BranchlessRoots {
  RL_DEVICE static float root_of_normal(float x) {
    float inverse = 0;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    const float root = x * inverse;
    return fmaf(fmaf(-root, root, x), 0.5F * inverse, root);
  }
};

// PTX's prmt. Each of the selector's low four nibbles picks a byte of {low, high}. A nibble whose top bit is
// set replicates that byte's sign bit instead, a mode that __byte_perm masks off.
RL_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Returns `addend` plus the dot product of the unsigned bytes of x and y.
RL_DEVICE uint32_t add_byte_products(uint32_t x, uint32_t y, uint32_t addend) { return __dp4a(x, y, addend); }

// Returns the dot product of the two unsigned halves of x and the two low bytes of y.
RL_DEVICE uint32_t half_byte_products(uint32_t x, uint32_t y) { return __dp2a_lo(x, y, 0U); }

// Returns (x & mask) | bits. With two constants, the compiler would make two instructions of it.
RL_DEVICE uint32_t mask_and_set(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

RL_DEVICE uint32_t add_bfloat16_pairs(uint32_t x, uint32_t y) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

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
