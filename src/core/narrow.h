// The FP8, FP4, integer and UE8M0 number formats, and their conversion to and from fp32.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace ridgeline {

inline constexpr uint32_t kFloatMagnitude = 0x7fffffffU;
inline constexpr uint32_t kFloatExponent = 0x7f800000U;  // Also infinity.
inline constexpr uint32_t kFloatNan = 0x7fc00000U;
inline constexpr int kFloatFractionBits = 23;

// A format with a sign, an exponent and a fraction, with subnormals. Magnitudes above kLargestCode are not
// finite.
template <int kExponentBits, int kFractionBits, uint32_t kLargestCode>
struct NarrowFloat {
  static constexpr int kSignShift = kExponentBits + kFractionBits;
  static constexpr int kDropped = kFloatFractionBits - kFractionBits;
  // These three constants are fp32 bit patterns.
  static constexpr uint32_t kSmallestNormal = (129U - (1U << (kExponentBits - 1))) << kFloatFractionBits;
  static constexpr uint32_t kRebias = kSmallestNormal - (1U << kFloatFractionBits);
  static constexpr uint32_t kLargest = (kLargestCode << kDropped) + kRebias;

  RL_HOST_DEVICE static float upcast(uint32_t code) {
    const uint32_t magnitude = code % (1U << kSignShift);
    uint32_t bits = (magnitude << kDropped) + kRebias;
    if (bits < kSmallestNormal) {
      bits = same_bits<uint32_t>(same_bits<float>(bits + (1U << kFloatFractionBits)) -
                                 same_bits<float>(kSmallestNormal));
    }
    if (magnitude > kLargestCode) bits = magnitude % (1U << kFractionBits) == 0 ? kFloatExponent : kFloatNan;
    return same_bits<float>(bits | (code >> kSignShift << 31));
  }

  // Rounds to nearest with ties to even. Overflow saturates to the largest finite value. FP4 has no NaN, so
  // it must not be given one.
  RL_HOST_DEVICE static uint32_t round(float value) {
    const auto bits = same_bits<uint32_t>(value);
    if (kSignShift == 7 && (bits & kFloatMagnitude) > kFloatExponent) return 0x7f;
    const uint32_t magnitude = (bits & kFloatMagnitude) < kLargest ? bits & kFloatMagnitude : kLargest;
    const uint32_t binade = magnitude < kSmallestNormal ? kSmallestNormal : magnitude & kFloatExponent;
    // The ulp of `offset` is this format's ulp in the binade, so adding it does the rounding.
    const uint32_t offset = binade + (kDropped << kFloatFractionBits);
    const uint32_t steps =
        same_bits<uint32_t>(same_bits<float>(magnitude) + same_bits<float>(offset)) - offset;
    return (((binade - kSmallestNormal) >> kDropped) + steps) | (bits >> 31 << kSignShift);
  }
};

using E4m3 = NarrowFloat<4, 3, 0x7e>;
using E5m2 = NarrowFloat<5, 2, 0x7b>;
using E2m1 = NarrowFloat<2, 1, 0x7>;

// An integer format. A 4-bit code is the value plus 8, and an 8-bit one is two's complement.
template <int kBits, uint32_t kLargestBits>
struct NarrowInteger {
  static constexpr int kSignShift = kBits - 1;
  static constexpr uint32_t kLargest = kLargestBits;  // As an fp32 bit pattern.

  RL_HOST_DEVICE static float upcast(uint32_t code) {
    return static_cast<float>(kBits == 4 ? static_cast<int>(code % 16) - 8 : static_cast<int8_t>(code));
  }
  // Rounds to nearest with ties to even, within a range that is symmetric about 0.
  RL_HOST_DEVICE static uint32_t round(float value) {
    const auto largest = same_bits<float>(uint32_t{kLargest});
    const auto integer = static_cast<int>(rintf(fminf(fmaxf(value, -largest), largest)));
    return kBits == 4 ? integer + 8 : integer & 0xff;
  }
};

using Int4 = NarrowInteger<4, 0x40e00000>;
using Int8 = NarrowInteger<8, 0x42fe0000>;

// Calls `visit` with the format of a type that quantised values are stored in.
template <class Result = void, class Visitor>
RL_HOST_DEVICE Result visit_narrow(Dtype dtype, Visitor&& visit) {
  if (dtype == Dtype::kFloat8E4m3) return visit(E4m3());
  if (is_integer(dtype)) return dtype == Dtype::kInt8 ? visit(Int8()) : visit(Int4());
  return dtype == Dtype::kFloat8E5m2 ? visit(E5m2()) : visit(E2m1());
}

RL_HOST_DEVICE float largest_value(Dtype dtype) {
  return visit_narrow<float>(
      dtype, [](auto format) { return same_bits<float>(uint32_t{decltype(format)::kLargest}); });
}

// A UE8M0 code means 2^(code - 127), and 255 means NaN.
RL_HOST_DEVICE float upcast_e8m0(uint32_t code) {
  const uint32_t top_fraction_bit = code == 0 || code == 255 ? 1U << (kFloatFractionBits - 1) : 0;
  return same_bits<float>(code << kFloatFractionBits | top_fraction_bit);
}

}  // namespace ridgeline
