// Upcasts pairs of FP8 and FP4 values to 16 bits, on cards with no instruction for it. A value's bits are
// shifted into the wider type's fields, and multiplying by a power of two corrects the exponent bias, for
// subnormals too.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/pairs.cuh"

namespace ridgeline::gpu::portable {

using ptx::kBothHalves;

// Each half of `codes` has a value at its top, under `magnitude_mask` and the sign.
template <Dtype kDtype, int kExponentBits>
RL_DEVICE uint32_t upcast_pair(uint32_t codes, uint32_t magnitude_mask, uint32_t addend) {
  constexpr int kWideExponentBits = kDtype == Dtype::kFloat16 ? 5 : 8;
  constexpr uint32_t kFactorExponent = (1 << kWideExponentBits) - (1 << (kExponentBits - 1)) - 1;
  const uint32_t moved =
      (codes & 0x8000 * kBothHalves) | (codes & magnitude_mask) >> (kWideExponentBits - kExponentBits);
  return ptx::multiply_add_pairs<kDtype>(moved, (kFactorExponent << (15 - kWideExponentBits)) * kBothHalves,
                                         addend);
}

// Upcasts the two values in the low 16 bits.
template <Dtype kDtype>
RL_DEVICE uint32_t upcast_e4m3_pair(uint32_t bytes) {
  constexpr uint32_t kMagnitudes = 0x7f00 * kBothHalves;
  const uint32_t codes = ptx::permute(bytes, 0, 0x1404);
  // Only NaN's magnitude carries into the sign, and a half full of that bit is a NaN to add.
  const uint32_t nans = ptx::permute((codes & kMagnitudes) + 0x100 * kBothHalves, 0, 0xbb99);
  return upcast_pair<kDtype, 4>(codes, kMagnitudes, nans);
}

template <Dtype kDtype>
RL_DEVICE uint32_t upcast_e2m1_pair(uint32_t byte) {
  return upcast_pair<kDtype, 2>(byte * (1U << 12 | 1U << 24), 0x7000 * kBothHalves, 0);
}

}  // namespace ridgeline::gpu::portable
