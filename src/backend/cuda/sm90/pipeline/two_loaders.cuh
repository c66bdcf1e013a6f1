// The producer side of a kernel that has two TMA pipelines, each of which one thread fills.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {

// Runs each loader in one lane of the first two producer warps, after the PDL wait. Consumers then need no
// wait of their own, since a full stage shows that the previous kernel has ended.
template <class LoadFirst, class LoadSecond>
RL_DEVICE void run_two_loaders(int producer, LoadFirst&& load_first, LoadSecond&& load_second) {
  if (producer < 2 && ptx::elect_one()) {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (producer == 0) {
      load_first();
    } else {
      load_second();
    }
  }
}

}  // namespace ridgeline::gpu
