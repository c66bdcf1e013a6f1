// The prologue of every warp-specialised kernel. A block's first warps are consumers, which multiply, and its
// last warpgroup holds the producers, which load.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/sync/barrier.cuh"

namespace ridgeline::gpu {

// The register counts are for each thread, after setmaxnreg. With 0, every warp keeps those of its launch.
template <int kConsumerWarps, int kConsumerRegisters, int kProducerRegisters>
struct WarpRoles {
  const int warp = ptx::warp_index();
  const int producer = warp - kConsumerWarps;  // Negative in a consumer.

  // Runs `step` in one lane of each warp, to initialise barriers and prefetch tensor maps.
  template <class Step>
  RL_DEVICE void set_up(Step&& step) const {
    if (ptx::elect_one()) step();
    __syncwarp();
  }

  // Waits until the block, or its cluster, has set up. Then it moves the producers' spare registers to the
  // consumers, and sends each warp to its role.
  template <class Consume, class Produce>
  RL_DEVICE void run(bool clustered, Consume&& consume, Produce&& produce) const {
    publish_barriers(clustered);
    if (producer < 0) {
      if constexpr (kConsumerRegisters > 0) ptx::grow_registers<kConsumerRegisters>();
      consume();
    } else {
      if constexpr (kProducerRegisters > 0) ptx::shrink_registers<kProducerRegisters>();
      produce();
    }
  }
};

}  // namespace ridgeline::gpu
