// A whole, aligned run whose type is known when compiling. It stays as it is stored, so a thread can have
// many loads in flight in few registers.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/runs.h"

namespace ridgeline::gpu {

using RunValues = float[kRunValues];

template <Dtype kDtype>
struct PackedRun {
  static constexpr int kValueBytes = size_of(kDtype);
  static constexpr int kBytes = kRunValues * kValueBytes;

  Words<kBytes> vector;

  // Zeros unless `wanted`.
  RL_DEVICE static PackedRun at(const std::byte* address, bool wanted = true) {
    PackedRun run{};
    if (wanted) run.vector = read_at<Words<kBytes>>(address);
    return run;
  }

  RL_DEVICE static PackedRun rounded(const RunValues& values) {
    PackedRun run;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (kValueBytes == 4) {
        run.vector.words[i] = same_bits<uint32_t>(values[i]);
      } else {
        run.vector.words[i] = ptx::round_pair<kDtype>(values[2 * i], values[2 * i + 1]);
      }
    }
    return run;
  }

  RL_DEVICE float operator[](int i) const {
    return widen(vector.words[i * kValueBytes / 4] >> i * kValueBytes % 4 * 8, kDtype);
  }
  RL_DEVICE void store(std::byte* address) const { write_at(address, vector); }
};

}  // namespace ridgeline::gpu
