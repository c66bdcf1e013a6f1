// A block-wide tree reduction in a fixed order.
#pragma once

#include "core/host_device.h"

namespace ridgeline::gpu {

// Sums `value` over a team of `size` threads, a power of two, that are `spacing` apart. Member 0 gets the
// sum. The whole block must call this.
template <int kThreads, class Value>
RL_DEVICE Value team_sum(Value value, int member, int size, int spacing) {
  __shared__ Value values[kThreads];
  for (int half = size / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) values[threadIdx.x] = value;
    __syncthreads();
    if (member < half) value += values[threadIdx.x + half * spacing];
  }
  if (size > 1) __syncthreads();
  return value;
}

}  // namespace ridgeline::gpu
