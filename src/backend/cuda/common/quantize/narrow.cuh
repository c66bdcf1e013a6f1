// Converts four quantised values at a time, with the conversion instructions where the GPU has them.
#pragma once

#include <type_traits>

#include "backend/cuda/common/ptx/fp8.cuh"
#include "backend/cuda/common/ptx/pairs.cuh"
#include "core/narrow.h"

namespace ridgeline::gpu {

template <class Format>
inline constexpr bool kIsInteger = std::is_same_v<Format, Int4> || std::is_same_v<Format, Int8>;
template <class Format>
inline constexpr int kCodeBits = Format::kSignShift + 1;

// Returns the packed codes of four values, the first in the lowest bits. Only FP8 takes a NaN.
template <class Format>
RL_DEVICE uint32_t round_four(const float* values) {
#if __CUDA_ARCH__ >= 890
  if constexpr (kCodeBits<Format> == 8 && !kIsInteger<Format>) {
    constexpr Dtype kDtype = std::is_same_v<Format, E4m3> ? Dtype::kFloat8E4m3 : Dtype::kFloat8E5m2;
    return __byte_perm(ptx::round_fp8_pair<kDtype>(values[0], values[1]),
                       ptx::round_fp8_pair<kDtype>(values[2], values[3]), 0x5410);
  }
#endif
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes |= Format::round(values[i]) << i * kCodeBits<Format>;
  return codes;
}

// The two codes are the low 16 bits. Every E4M3 value is exact in fp16.
RL_DEVICE uint32_t e4m3_pair_as_float16(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  return ptx::upcast_e4m3_pair_to_float16(static_cast<uint16_t>(codes));
#else
  // With its fields moved into fp16's, a value is 2^8 times too small. The code for NaN, and no other,
  // carries into its sign when 1 is added.
  constexpr uint32_t kTwoToThe8 = 0x5c005c00;
  constexpr uint32_t kSigns = 0x80008000;
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = spread & ~kSigns;
  const uint32_t nans = (magnitudes + 0x01000100) >> 1 & 0x40004000;
  return ptx::multiply_add_pairs<Dtype::kFloat16>((spread & kSigns) | magnitudes >> 1 | nans, kTwoToThe8,
                                                  kSigns);
#endif
}

template <class Format>
  requires kIsInteger<Format>
RL_DEVICE void upcast_four(uint32_t codes, float* values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = Format::upcast(codes >> i * kCodeBits<Format>);
}

template <class Format>
RL_DEVICE void upcast_four(uint32_t codes, float* values) {
  uint32_t halves[2] = {};
  if constexpr (std::is_same_v<Format, E2m1>) {
    // Convert to E5M2 with a table of the eight magnitudes. The signs are masked out of the selector, where a
    // nibble's top bit would select a byte's sign.
    const uint32_t signs = __byte_perm(codes << 4, codes, 0x5140) & 0x80808080U;
    codes = __byte_perm(0x3e3c3800, 0x46444240, codes & 0x7777) | signs;
  }
  if constexpr (!std::is_same_v<Format, E4m3>) {
    // E5M2 is the upper half of an fp16.
    halves[0] = __byte_perm(codes, 0, 0x1404);
    halves[1] = __byte_perm(codes, 0, 0x3424);
  } else {
    halves[0] = e4m3_pair_as_float16(codes);
    halves[1] = e4m3_pair_as_float16(codes >> 16);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = upcast_float16(halves[i / 2] >> i % 2 * 16);
}

}  // namespace ridgeline::gpu
