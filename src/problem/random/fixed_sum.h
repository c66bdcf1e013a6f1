// A fixed-point sum of normal samples. They are added as integers, so that the order, which differs between
// devices, changes no bit.
#pragma once

#include "problem/random/samples.h"
#include "problem/sum/problem.h"

namespace ridgeline {

// Each term is truncated toward zero to a multiple of 2^-26, or in float64 of 2^-52.
struct FixedSum {
  static constexpr float kScale = 0x1p26F;

  int64_t coarse;
  int64_t fine;

  RL_HOST_DEVICE void operator+=(const FixedSum& other) {
    coarse += other.coarse;
    fine += other.fine;
  }

  // Adds the samples from `begin` up to `end`.
  template <int kCount, class Arithmetic>
  RL_HOST_DEVICE void add(const Samples<kCount, Arithmetic>& samples, Dtype dtype, int begin, int end) {
    if (dtype == Dtype::kFloat64) {
      for (int i = 0; i < kCount; ++i) {
        const double scaled = i >= begin && i < end ? same_bits<double>(samples.wide_word(i)) * kScale : 0;
        const auto whole = static_cast<int32_t>(scaled);
        coarse += whole;
        fine += static_cast<int32_t>((scaled - whole) * kScale);
      }
      return;
    }
    visit_dtype(dtype, [&](auto type) {
      for (int i = 0; i < kCount; ++i) {
        const auto term = static_cast<int32_t>(upcast(samples.word(i), decltype(type)::kValue) * kScale);
        coarse += i >= begin && i < end ? term : 0;
      }
    });
  }

  RL_HOST_DEVICE void store(std::byte* address, Dtype dtype) const {
    store_sum(address, dtype, (static_cast<double>(coarse) + static_cast<double>(fine) / kScale) / kScale);
  }
};

}  // namespace ridgeline
