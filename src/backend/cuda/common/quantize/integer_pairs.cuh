// Upcasts pairs of 4-bit and 8-bit codes to 16 bits, less their zero point, exactly. A code goes into the
// fraction of a number whose last place is worth 1, and an addend takes that number and the zero point away.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/pairs.cuh"

namespace ridgeline::gpu {

template <Dtype kDtype, int kBits>
struct IntegerPairs {
  static constexpr uint32_t kUsualZero = kBits == 4 ? 8 : 0;
  // Times a byte, it puts the byte's nibbles at the bottom of a pair's halves.
  static constexpr uint32_t kNibbleSpread = 0x1001;

  // The zero point is a code, in the low byte.
  RL_DEVICE static uint32_t addend_for(uint32_t zero) {
    const uint32_t both = zero * ptx::kBothHalves;
    if constexpr (kBits == 4) return ptx::mask_and_set(both, kNibbles, kBase | kSigns);
    if constexpr (kHalf) return both ^ (kTopBits | kBase | kSigns);
    return signed_bytes(both) ^ kSigns;
  }

  // Two nibbles times kNibbleSpread, or two bytes in the low 16 bits.
  RL_DEVICE static uint32_t upcast(uint32_t codes, uint32_t addend) {
    if constexpr (kBits == 4) return add(ptx::mask_and_set(codes, kNibbles, kBase), addend);
    const uint32_t bytes = ptx::permute(codes, 0, 0x4140);
    return add(kHalf ? bytes ^ (kTopBits | kBase) : signed_bytes(bytes), addend);
  }

 private:
  static constexpr bool kHalf = kDtype == Dtype::kFloat16;
  static constexpr uint32_t kBase = (kHalf ? 0x6400 : 0x4300) * ptx::kBothHalves;  // 1024 or 128.
  static constexpr uint32_t kOnes = (kHalf ? 0x3c00 : 0x3f80) * ptx::kBothHalves;
  static constexpr uint32_t kSigns = 0x8000 * ptx::kBothHalves;
  static constexpr uint32_t kNibbles = 0xf * ptx::kBothHalves;
  static constexpr uint32_t kTopBits = 0x80 * ptx::kBothHalves;

  RL_DEVICE static uint32_t add(uint32_t x, uint32_t y) {
    return ptx::multiply_add_pairs<kDtype>(x, kOnes, y);
  }

  // bf16's fraction has only seven bits, so the byte's sign chooses between subtracting 128 and 256.
  RL_DEVICE static uint32_t signed_bytes(uint32_t bytes) {
    return add(ptx::mask_and_set(bytes, kTopBits - ptx::kBothHalves, kBase),
               ptx::mask_and_set(bytes, kTopBits, kBase | kSigns));
  }
};

}  // namespace ridgeline::gpu
