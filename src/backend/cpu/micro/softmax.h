// Microkernel::largest and exponentiate.
#pragma once

#include "backend/cpu/micro/vector.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

inline float largest(const float* scores, int count) {
  const auto larger = [](Vector most, Vector some) { return some > most ? some : most; };
  Vector most = Vector{} - __builtin_inff();
  for (int i = 0; i < count; i += kLanes) most = larger(most, load(scores + i));
  return reduce(most, larger);
}

// To about an ulp, for x <= 0. What would be subnormal is 0.
inline Vector exponential(Vector x) {
  constexpr float kRounder =
      0x1.8p23F + 127;  // Adding it leaves a whole number's biased exponent in the low bits.
  constexpr float kLn2High = 0.693359375F;  // So short that its multiples are exact.
  constexpr float kLn2Low = -2.12194440e-4F;
  const Vector rounded = x * 1.44269504F + kRounder;
  const Vector power = rounded - kRounder;
  const Vector rest = x - power * kLn2High - power * kLn2Low;
  constexpr float kInverseFactorials[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  Vector series = Vector{} + 1.0F / 5040;
  for (const float term : kInverseFactorials) series = series * rest + term;
  const auto two_to_the_power = __builtin_bit_cast(Vector, __builtin_bit_cast(Integers, rounded) << 23);
  return x < -87 ? Vector{} : series * two_to_the_power;
}

inline float exponentiate(float* scores, int count, float pivot) {
  Vector sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Vector weights = exponential(load(scores + i) - pivot);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_of_lanes(sums);
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
