// Warms a kernel's parameters up.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {

// Reads every cache line of the kernel's parameters from `kFirst` on, all at once. They start cold in every
// launch, and would otherwise miss one after another. It always returns true, but the compiler keeps the
// loads only if the caller uses the result.
template <size_t kFirst = 0, class Params>
RL_DEVICE bool touch_parameters(const Params& params) {
  constexpr size_t kLineBytes = 64;
  uint32_t words = 0;
#pragma unroll
  for (size_t offset = kFirst; offset < sizeof(params); offset += kLineBytes)
    words |= reinterpret_cast<const uint32_t*>(&params)[offset / sizeof(words)];
  return ptx::zero_from(words) == 0;
}

}  // namespace ridgeline::gpu
