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

  RL_HOST_DEVICE int64_t at(int64_t row, int64_t column) const {
    const std::byte* address = data + row * row_step + column * column_step;
    return wide ? read_at<int64_t>(address) : read_at<int32_t>(address);
  }
  RL_HOST_DEVICE int64_t operator[](int64_t index) const { return at(0, index); }

  // Past any cache of this processor's own, which may hold what was there before another wrote.
  RL_HOST_DEVICE int64_t latest(int64_t index) const {
    const std::byte* address = data + index * column_step;
    if (wide) return *reinterpret_cast<const volatile int64_t*>(address);
    return *reinterpret_cast<const volatile int32_t*>(address);
  }

  // For int32.
  RL_HOST_DEVICE void set(int64_t index, int64_t value) const {
    write_at(data + index * column_step, static_cast<int32_t>(value));
  }
};

}  // namespace ridgeline
