// One thread finds a block's work items, several ahead, and the other roles take them from a ring.
#pragma once

#include "cuda/attention/traits.cuh"

namespace ridgeline::gpu {

// An item stays in shared memory, and is read there, until each warp has released it. The last has no
// queries.
class WorkRing {
 public:
  RL_DEVICE explicit WorkRing(Ring ring) : ring_(ring) {}

  // By one thread.
  RL_DEVICE void schedule(const AttentionParams& params) {
    if (params.problem.ragged()) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
         step += static_cast<int>(gridDim.x))
      params.scheduler.for_each_item(params.problem, step, [&](const AttentionWork& work) { publish(work); });
    publish({});
  }

  // The rest are for whole warps.
  RL_DEVICE bool wait_for_item() const {
    ring_.wait_until_full();
    return ptx::keep_uniform(item().queries) != 0;
  }
  RL_DEVICE const AttentionWork& item() const {
    return *reinterpret_cast<const AttentionWork*>(ring_.data());
  }
  RL_DEVICE void skip() { ring_.advance(); }
  RL_DEVICE void release() {
    ring_.empty(ring_.stage()).arrive();
    ring_.advance();
  }

 private:
  RL_DEVICE void publish(const AttentionWork& work) {
    ring_.wait_until_empty();
    *reinterpret_cast<AttentionWork*>(ring_.data()) = work;
    ring_.full(ring_.stage()).arrive();
    ring_.advance();
  }

  Ring ring_;
};

}  // namespace ridgeline::gpu
