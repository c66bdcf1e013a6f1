// Floats as unsigned integers in the same order, for selection by integer maxima and by radix.
#pragma once

#include "core/dtype.h"

namespace ridgeline {

// The two zeros have one key. `value` must not be NaN.
RL_HOST_DEVICE uint32_t ordered_key(float value) {
  constexpr uint32_t kSign = 0x80000000U;
  const auto bits = same_bits<uint32_t>(value + 0.0F);
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

RL_HOST_DEVICE float value_of_key(uint32_t key) {
  constexpr uint32_t kSign = 0x80000000U;
  return same_bits<float>((key & kSign) != 0 ? key ^ kSign : ~key);
}

RL_HOST_DEVICE float nan_as_lowest(float value) { return fmaxf(value, -INFINITY); }

}  // namespace ridgeline
