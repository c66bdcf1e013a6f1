// The vectors of the instruction set that RIDGELINE_ISA names, and the few operations on them that the
// compiler's vector types lack.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace ridgeline::cpu::RIDGELINE_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;
#else
inline constexpr int kLanes = 4;
// Out of 16: with no FMA, the multiplications need some as temporaries.
inline constexpr int kRegisters = 12;
#endif

inline constexpr int kVectorBytes = kLanes * sizeof(float);

using Vector = float __attribute__((vector_size(kVectorBytes)));
using Integers = int32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using EachLane = std::make_integer_sequence<int, kLanes>;

template <class Loaded = Vector>
Loaded load(const void* address) {
  Loaded values;
  __builtin_memcpy(&values, address, sizeof(values));
  return values;
}

inline void store(float* address, Vector values) { __builtin_memcpy(address, &values, sizeof(values)); }

// Interleaves the lanes of two vectors, starting at lane kFirst of each.
template <int kFirst, int... kLane>
Vector zip(Vector even, Vector odd, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(even, odd, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

template <int kDistance, int... kLane>
Vector swap_lanes(Vector values, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class Combine>
float reduce(Vector values, Combine combine) {
  if constexpr (kDistance == 0) {
    return values[0];
  } else {
    return reduce<kDistance / 2>(combine(values, swap_lanes<kDistance>(values, EachLane())), combine);
  }
}

inline float sum_of_lanes(Vector values) {
  return reduce(values, [](Vector some, Vector others) { return some + others; });
}

inline Vector pick_lanes(Vector values, Integers lanes) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __builtin_bit_cast(__m512i, lanes), values);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(values, __builtin_bit_cast(__m256i, lanes));
#else
  return Vector{values[lanes[0]], values[lanes[1]], values[lanes[2]], values[lanes[3]]};
#endif
}

template <int kFirst, int... kLane>
auto half_of(UnsignedShorts values, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (kFirst + kLane)...);
}

// Upcasts the lower (0) or upper (1) half of a vector of fp16.
template <int kHalf>
Vector upcast_halves(UnsignedShorts halves) {
  const auto some = half_of<kHalf * kLanes>(halves, EachLane());
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, some));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, some));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(some));
#else
  const auto bits = __builtin_convertvector(some, Integers);
  const Integers magnitude = bits & 0x7fff;
  const Integers normal = (magnitude << 13) + 0x38000000 + ((magnitude >= 0x7c00) & 0x38000000);
  const Vector subnormal = __builtin_convertvector(magnitude, Vector) * 0x1p-24F;
  const Vector converted = magnitude < 0x400 ? subnormal : __builtin_bit_cast(Vector, normal);
  return bits == magnitude ? converted : -converted;
#endif
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
