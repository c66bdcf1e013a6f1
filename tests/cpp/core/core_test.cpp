// Tests of the number formats and the integer helpers.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace ridgeline {
namespace {

TEST(FastDivisor, MatchesDivisionAtEveryBoundary) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int divisor : {1, 2, 3, 7, 18, 132, 641, 65535, 65536, 65537, (1 << 30) + 1, kLargest}) {
    const FastDivisor fast(divisor);
    const int last_multiple = kLargest / divisor * divisor;
    for (const int dividend : {0, 1, divisor - 1, divisor, last_multiple - 1, last_multiple, kLargest}) {
      EXPECT_EQ(fast.divide(dividend).quotient, dividend / divisor) << dividend << " / " << divisor;
      EXPECT_EQ(fast.divide(dividend).remainder, dividend % divisor) << dividend << " % " << divisor;
    }
  }
}

TEST(Float16, EveryFiniteValueUpcastsByTheDefinition) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const int fraction = bits & 0x3ff;
    const double expected =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(upcast_float16(bits), expected) << bits;
    ASSERT_EQ(upcast_float16(bits | 0x8000), -expected) << bits;
  }
}

TEST(Rounding, GoesToNearestAndTiesToEven) {
  for (const auto& [dtype, infinity] : {std::pair{Dtype::kFloat16, 0x7c00U}, {Dtype::kBfloat16, 0x7f80U}}) {
    for (uint32_t bits = 0; bits + 1 < infinity; ++bits) {
      const float value = upcast(bits, dtype);
      const float tie = value + (upcast(bits + 1, dtype) - value) / 2;
      ASSERT_EQ(round_to(-value, dtype), bits | 0x8000);
      ASSERT_EQ(round_to(std::nextafter(tie, 0.0F), dtype), bits);
      ASSERT_EQ(round_to(tie, dtype), bits + bits % 2);
      ASSERT_EQ(round_to(std::nextafter(tie, INFINITY), dtype), bits + 1);
    }
    EXPECT_EQ(round_to(std::numeric_limits<float>::max(), dtype), infinity);
    EXPECT_EQ(upcast(infinity, dtype), INFINITY);
    EXPECT_TRUE(std::isnan(upcast(round_to(same_bits<float>(0x7f800001U), dtype), dtype)));
  }
}

}  // namespace
}  // namespace ridgeline
