// An mbarrier: a barrier in shared memory that counts arrivals and transaction bytes.
#pragma once

#include <cuda/ptx>

#include <cstdint>

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"

namespace ridgeline::gpu {

class Barrier {
 public:
  RL_DEVICE void initialise(int arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }
  RL_DEVICE void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  RL_DEVICE void arrive_expecting(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  // Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
  RL_DEVICE void wait(uint32_t parity) {
#ifdef RIDGELINE_CHECKED
    // A protocol error then ends in a launch failure, not in a hung card.
    constexpr uint32_t kDeadline = 2;  // The unit is 2^32 cycles, so that the start time takes one register.
    if (cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) return;
    const uint32_t start = cuda::ptx::get_sreg_clock_hi();
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
      if (cuda::ptx::get_sreg_clock_hi() - start > kDeadline) ptx::fault();
    }
#else
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
#endif
  }

  RL_DEVICE uint64_t* word() { return &state_; }

 private:
  uint64_t state_;
};

// TMA and wgmma reach shared memory through the async proxy, and all other instructions through the generic
// one. A barrier does not order the two. So a generic access needs this fence before an async one to the same
// bytes, in either thread, unless both only read. An async access before a generic one needs no fence.
RL_DEVICE void fence_async_proxy() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

// Synchronises after barriers are initialised. If `clustered`, every block of the cluster may then use every
// block's barriers.
RL_DEVICE void publish_barriers(bool clustered) {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  __syncthreads();
  if (clustered) {
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }
}

}  // namespace ridgeline::gpu
