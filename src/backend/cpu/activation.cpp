// Vectorised activation functions for the CPU.
#include "backend/cpu/activation.h"

#include <bit>

#include "backend/cpu/vectorised.h"
#include "core/narrow.h"

namespace ridgeline::cpu {
namespace {

// The C library's exp2 is a call, which keeps a loop from vectorising.
struct InlineMath : LibraryMath {
  // Accurate to about an ulp for x from -126 to 127. Far below that the result is 0, and far above infinite.
  static float exp2(float x) {
    // Adding this rounds to a whole number n, and leaves the biased exponent of 2^n in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    // ln(2)^n / n!, for n from 1 up.
    constexpr float kTerms[] = {6.93147181e-1F, 2.40226507e-1F, 5.55041087e-2F, 9.61812911e-3F,
                                1.33335581e-3F, 1.54035304e-4F, 1.52527338e-5F};
    const float clamped = at_most(at_least(x, -127), 128);
    const float rounded = clamped + kRounder;
    const float rest = clamped - (rounded - kRounder);
    // The terms are evaluated in pairs, since one dependent chain would leave the vector units waiting.
    const float square = rest * rest;
    const float low = (kTerms[1] + kTerms[2] * rest) * square + kTerms[0] * rest;
    const float high = (kTerms[5] + kTerms[6] * rest) * square + (kTerms[3] + kTerms[4] * rest);
    const float series = 1 + (high * (square * square) + low);
    return series * std::bit_cast<float>(std::bit_cast<uint32_t>(rounded) << kFloatFractionBits);
  }
};

}  // namespace

void activate(const Activation& activation, float* values, int count) {
  visit_activation<InlineMath>(activation, [&](auto function) {
    vectorised([=] {
      for (int i = 0; i < count; ++i) values[i] = function(values[i]);
    });
  });
}

}  // namespace ridgeline::cpu
