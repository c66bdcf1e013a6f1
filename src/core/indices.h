// Arrays of indices in device memory, such as group offsets and page tables. Their values are untrusted.
#pragma once

#include "core/dtype.h"

namespace ridgeline {

// A vector or matrix of int32 or int64.
struct Indices {
  std::byte* data = nullptr;
  int64_t row_step = 0;  // In bytes.
  int64_t column_step = 0;
  // Whether the elements are int64.
  bool wide = false;

  RL_HOST_DEVICE bool present() const { return data != nullptr; }

  RL_HOST_DEVICE const std::byte* address(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }
  RL_HOST_DEVICE int64_t at(int64_t row, int64_t column) const {
    return wide ? read_at<int64_t>(address(row, column)) : read_at<int32_t>(address(row, column));
  }
  RL_HOST_DEVICE int64_t operator[](int64_t index) const { return at(0, index); }

  // An element's raw words, as loaded. A GPU stalls for a load only at the first use of its value, and
  // upcasting to int64 would be such a use, so value_of does that later.
  struct Words {
    int32_t low = 0;
    int32_t high = 0;
  };
  // A volatile load, which bypasses any cache private to this processor (an SM's L1). Such a cache may hold
  // what was there before another processor wrote.
  RL_HOST_DEVICE Words latest(int64_t index) const {
    const auto* words = reinterpret_cast<const volatile int32_t*>(data + index * column_step);
    return {words[0], wide ? words[1] : 0};
  }
  RL_HOST_DEVICE int64_t value_of(Words words) const { return wide ? same_bits<int64_t>(words) : words.low; }

  // Writes one element of an int32 vector.
  RL_HOST_DEVICE void set(int64_t index, int64_t value) const {
    write_at(data + index * column_step, static_cast<int32_t>(value));
  }
};

}  // namespace ridgeline
