// Integer helpers for host and device code: rounding divisions, min and max, and fast division by a constant.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace ridgeline {

template <class T, class U>
RL_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
RL_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// Device code cannot call std::min and std::max.
template <class T>
RL_HOST_DEVICE constexpr T smaller(T first, T second) {
  return second < first ? second : first;
}
template <class T>
RL_HOST_DEVICE constexpr T larger(T first, T second) {
  return first < second ? second : first;
}

// Division by a number known before launch, as a multiplication and a shift: the GPU has no integer divider.
// Exact for dividends in [0, 2^31).
class FastDivisor {
 public:
  FastDivisor() = default;
  RL_HOST_DEVICE explicit constexpr FastDivisor(int divisor) : divisor_(divisor) {
    if (divisor <= 1) return;
    shift_ += 32 - __builtin_clz(divisor - 1);
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, static_cast<uint64_t>(divisor)));
  }

  struct Result {
    int quotient;
    int remainder;
  };

  RL_HOST_DEVICE constexpr Result divide(int dividend) const {
    const auto quotient =
        static_cast<int>((uint64_t{multiplier_} * static_cast<uint32_t>(dividend)) >> shift_);
    return {quotient, dividend - quotient * divisor_};
  }
  RL_HOST_DEVICE constexpr int divisor() const { return divisor_; }

 private:
  int divisor_ = 1;
  uint32_t multiplier_ = 1U << 31;
  int shift_ = 31;
};

}  // namespace ridgeline
