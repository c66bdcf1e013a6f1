// Microkernel::max_score and exponentiate, the inner loops of a softmax.
#pragma once

#include "backend/cpu/micro/vector.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

inline float max_score(const float* scores, int count) {
  const auto larger = [](Vector maxima, Vector some) { return some > maxima ? some : maxima; };
  Vector maxima = Vector{} - __builtin_inff();
  for (int i = 0; i < count; i += kLanes) maxima = larger(maxima, load(scores + i));
  return reduce(maxima, larger);
}

// Returns exp(x) for x <= 0, to about an ulp. Subnormal results are flushed to 0.
inline Vector exponential(Vector x) {
  // Adding this rounds to a whole number n, and leaves the biased exponent of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLn2High = 0.693359375F;  // It has so few bits that its multiples are exact.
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

inline float exponentiate(float* scores, int count, float row_max) {
  Vector sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Vector weights = exponential(load(scores + i) - row_max);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_of_lanes(sums);
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
