// Transforms from random bits to uniform and normal samples. They use only operations that IEEE 754 rounds
// correctly, never a library's logarithm or sine, so every device gives the same bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace ridgeline {

RL_HOST_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
RL_HOST_DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Evaluates by Horner's rule. The coefficients are given from the highest power to the lowest.
template <class Real, class... Rest>
RL_HOST_DEVICE Real polynomial(Real x, Real value, Rest... coefficients) {
  ((value = multiply_add(value, x, coefficients)), ...);
  return value;
}

// Returns kFactor * log(x) for a positive normal x, which it splits into a power of two and a value from
// sqrt(1/2) to sqrt(2). kFactor is a power of two or its negative, and is folded into the coefficients.
template <int kFactor>
RL_HOST_DEVICE float scaled_logarithm(float x) {
  const auto bits = same_bits<uint32_t>(x);
  const uint32_t exponent = (bits - 0x3f3504f3U) & 0xff800000U;
  const float f = same_bits<float>(bits - exponent) - 1;
  const auto scaled = [&](auto... coefficients) { return polynomial(f, kFactor * coefficients...); };
  const float rest = scaled(0.0873489678F, -0.143076137F, 0.14917995F, -0.16570498F, 0.199620694F,
                            -0.250017554F, 0.333339512F, -0.499999911F, 1.0F);
  return fmaf(f, rest,
              static_cast<float>(static_cast<int32_t>(exponent)) * (kFactor * 0.693147182F * 0x1p-23F));
}

// Returns log(x) in float64, by the series of 2 atanh(s).
RL_HOST_DEVICE double logarithm(double x) {
  const auto bits = same_bits<uint64_t>(x);
  const uint64_t exponent = (bits - 0x3fe6a09e667f3bcdU) & 0xfff0000000000000U;
  const double f = same_bits<double>(bits - exponent) - 1;
  const double s = f / (2 + f);
  const double rest = polynomial(s * s, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11, 2.0 / 9,
                                 2.0 / 7, 2.0 / 5, 2.0 / 3);
  const auto power = static_cast<double>(static_cast<int32_t>(exponent >> 32));
  return fma(power, 0.6931471805599453 * 0x1p-20, fma(s * s * s, rest, 2 * s));
}

// erfinv(u) for |u| < 1, by M. Giles's polynomials from "Approximating the erfinv function", which JAX uses
// too.
struct InverseErf {
  float u;
  float w;

  RL_HOST_DEVICE static InverseErf of(float u) { return {u, scaled_logarithm<-1>(1 - u * u)}; }

  // About one uniform sample in 300 falls in the tail.
  RL_HOST_DEVICE bool in_tail() const { return w >= 5; }

  RL_HOST_DEVICE float central() const {
    return u * polynomial(w - 2.5F, 2.81022636e-08F, 3.43273939e-07F, -3.5233877e-06F, -4.39150654e-06F,
                          2.1858087e-04F, -1.25372503e-03F, -4.17768164e-03F, 0.246640727F, 1.50140941F);
  }
  RL_HOST_DEVICE float tail() const {
    return u * polynomial(sqrtf(w) - 3, -2.00214257e-04F, 1.00950558e-04F, 1.34934322e-03F, -3.67342844e-03F,
                          5.73950773e-03F, -7.6224613e-03F, 9.43887047e-03F, 1.00167406F, 2.83297682F);
  }
};

RL_HOST_DEVICE double inverse_erf(double u) {
  const double w = -logarithm(1 - u * u);
  if (w < 6.25) {
    return u * polynomial(w - 3.125, -3.64441206401782e-21, -1.6850591381820166e-19, 1.28584807152564e-18,
                          1.1157877678025181e-17, -1.333171662854621e-16, 2.0972767875968562e-17,
                          6.637638134358324e-15, -4.054566272975207e-14, -8.151934197605472e-14,
                          2.6335093153082323e-12, -1.2975133253453532e-11, -5.415412054294628e-11,
                          1.0512122733215323e-09, -4.112633980346984e-09, -2.9070369957882005e-08,
                          4.2347877827932404e-07, -1.3654692000834679e-06, -1.3882523362786469e-05,
                          0.00018673420803405714, -0.000740702534166267, -0.006033670871430149,
                          0.24015818242558962, 1.6536545626831027);
  }
  if (w < 16) {
    return u * polynomial(sqrt(w) - 3.25, 2.2137376921775787e-09, 9.075656193888539e-08,
                          -2.7517406297064545e-07, 1.8239629214389228e-08, 1.5027403968909828e-06,
                          -4.013867526981546e-06, 2.9234449089955446e-06, 1.2475304481671779e-05,
                          -4.7318229009055734e-05, 6.828485145957318e-05, 2.4031110387097894e-05,
                          -0.0003550375203628475, 0.0009532893797373805, -0.0016882755560235047,
                          0.002491442096107851, -0.003751208507569241, 0.005370914553590064,
                          1.0052589676941592, 3.0838856104922208);
  }
  return u * polynomial(sqrt(w) - 5, -2.7109920616438573e-11, -2.555641816996525e-10, 1.5076572693500548e-09,
                        -3.789465440126737e-09, 7.61570120807834e-09, -1.496002662714924e-08,
                        2.914795345090108e-08, -6.771199775845234e-08, 2.2900482228026655e-07,
                        -9.9298272942317e-07, 4.526062597223154e-06, -1.968177810553167e-05,
                        7.599527703001776e-05, -0.00021503011930044477, -0.00013871931833623122,
                        1.0103004648645344, 4.849906401408584);
}

// Returns a sample in [0, 1): the top bits become the mantissa of a number from 1 to 2, and 1 is subtracted.
RL_HOST_DEVICE float unit_uniform(uint32_t bits) { return same_bits<float>(bits >> 9 | 0x3f800000U) - 1; }
RL_HOST_DEVICE double unit_uniform(uint64_t bits) {
  return same_bits<double>(bits >> 12 | 0x3ff0000000000000U) - 1;
}

// JAX's normal is sqrt(2) erfinv(u), where u starts at the number just above -1.
inline constexpr float kRootOfTwo = 1.41421354F;

RL_HOST_DEVICE float signed_uniform(uint32_t bits) { return fmaf(unit_uniform(bits), 2, -1 + 0x1p-24F); }

RL_HOST_DEVICE double inverted_normal(uint64_t bits) {
  return 1.4142135623730951 * inverse_erf(fma(unit_uniform(bits), 2.0, -1 + 0x1p-53));
}

// Samples a 16-bit type as JAX does, rounding after each step. JAX uses 16 random bits for float16, and only
// 8 for bfloat16.
template <Dtype kDtype>
struct NarrowSampler {
  static constexpr int kMantissaBits = kDtype == Dtype::kFloat16 ? 10 : 7;
  static constexpr int kSampledBits = kDtype == Dtype::kFloat16 ? 16 : 8;

  RL_HOST_DEVICE static float rounded(float value) { return upcast(round_to(value, kDtype), kDtype); }

  RL_HOST_DEVICE static float unit(uint32_t bits) {
    return unit_uniform(bits >> (kSampledBits - kMantissaBits) << (32 - kMantissaBits));
  }
  // The caller does the final rounding to the 16-bit type.
  RL_HOST_DEVICE static float normal(uint32_t bits) {
    const auto inverse = InverseErf::of(fmaf(unit(bits), 2, -1 + 0.5F / (1 << kMantissaBits)));
    return rounded(kRootOfTwo) * rounded(inverse.in_tail() ? inverse.tail() : inverse.central());
  }
};

struct NormalPair {
  float first;
  float second;
};

// The Box-Muller transform of two signed words. One gives the radius and its sign, and the other an angle on
// the right half of the circle. The logarithm's argument stays below 1, so the square root's argument is
// never zero or subnormal.
template <class Arithmetic>
RL_HOST_DEVICE NormalPair box_muller(int32_t radius_bits, int32_t angle_bits) {
  const auto number = static_cast<float>(radius_bits);
  const float uniform = fmaf(fabsf(number), 0x1p-31F - 0x1p-55F, 0x1p-32F);
  const float radius = copysignf(Arithmetic::root_of_normal(scaled_logarithm<-2>(uniform)), number);
  const float x = static_cast<float>(angle_bits) * 0x1p-32F;  // The angle over pi.
  const float cosine = polynomial(x * x, 0.220080286F, -1.33209372F, 4.05845118F, -4.93479538F, 1.0F);
  const float sine =
      x * polynomial(x * x, 0.0775602832F, -0.598242104F, 2.55006981F, -5.16770983F, 3.14159274F);
  return {radius * cosine, radius * sine};
}

}  // namespace ridgeline
