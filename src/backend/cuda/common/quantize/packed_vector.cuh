// A complete, aligned vector whose type is known at compile time. It stays packed as it is stored, so a
// thread can have many loads in flight in few registers.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/plan/vectors.h"
#include "core/activation.h"

namespace ridgeline::gpu {

using VectorValues = float[kVectorValues];

RL_DEVICE void activate(const Activation& activation, VectorValues& values) {
  if (activation.kind == ActivationKind::kNone) return;
  visit_activation<ptx::FastMath>(activation, [&](auto function) {
#pragma unroll
    for (float& value : values) value = function(value);
  });
}

template <Dtype kDtype>
struct PackedVector {
  static constexpr int kValueBytes = size_of(kDtype);
  static constexpr int kBytes = kVectorValues * kValueBytes;

  Words<kBytes> vector;

  // Loads a vector, or returns zeros if it is not `wanted`.
  RL_DEVICE static PackedVector at(const std::byte* address, bool wanted = true) {
    PackedVector packed{};
    if (wanted) packed.vector = read_at<Words<kBytes>>(address);
    return packed;
  }

  RL_DEVICE static PackedVector rounded(const VectorValues& values) {
    PackedVector packed;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (kValueBytes == 4) {
        packed.vector.words[i] = same_bits<uint32_t>(values[i]);
      } else {
        packed.vector.words[i] = ptx::round_pair<kDtype>(values[2 * i], values[2 * i + 1]);
      }
    }
    return packed;
  }

  RL_DEVICE float operator[](int i) const {
    return upcast(vector.words[i * kValueBytes / 4] >> i * kValueBytes % 4 * 8, kDtype);
  }
  RL_DEVICE void store(std::byte* address) const { write_at(address, vector); }
};

}  // namespace ridgeline::gpu
