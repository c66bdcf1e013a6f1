// Integers in the device's memory that say where other values are. Nothing may trust them.
#pragma once

#include "core/dtype.h"

namespace ridgeline {

// A vector or matrix of int32 or int64.
struct Indices {
  std::byte* data = nullptr;
  int64_t row_step = 0;  // In bytes.
  int64_t column_step = 0;
  bool wide = false;

  RL_HOST_DEVICE bool present() const { return data != nullptr; }

  RL_HOST_DEVICE const std::byte* address(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }
  RL_HOST_DEVICE int64_t at(int64_t row, int64_t column) const {
    return wide ? read_at<int64_t>(address(row, column)) : read_at<int32_t>(address(row, column));
  }
  RL_HOST_DEVICE int64_t operator[](int64_t index) const { return at(0, index); }

  // An element as it is loaded. A GPU waits for a load only at its first use, and widening it would be one.
  struct Words {
    int32_t low = 0;
    int32_t high = 0;
  };
  // Past any cache of this processor's own, which may hold what was there before another wrote.
  RL_HOST_DEVICE Words latest(int64_t index) const {
    const auto* words = reinterpret_cast<const volatile int32_t*>(data + index * column_step);
    return {words[0], wide ? words[1] : 0};
  }
  RL_HOST_DEVICE int64_t value_of(Words words) const { return wide ? same_bits<int64_t>(words) : words.low; }

  // For int32.
  RL_HOST_DEVICE void set(int64_t index, int64_t value) const {
    write_at(data + index * column_step, static_cast<int32_t>(value));
  }
};

}  // namespace ridgeline
