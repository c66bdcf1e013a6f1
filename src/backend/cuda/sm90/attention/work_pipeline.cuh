// The tile scheduler's pipeline. One thread finds a block's work items, several ahead, for the other roles.
#pragma once

#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

// An item stays in shared memory, and is read there, until each warp has released it. An item with no queries
// marks the end.
class WorkPipeline {
 public:
  RL_DEVICE explicit WorkPipeline(Pipeline pipeline) : pipeline_(pipeline) {}

  // Publishes all of this block's items. One thread calls this.
  RL_DEVICE void schedule(const AttentionParams& params) {
    if (params.problem.ragged()) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
         step += static_cast<int>(gridDim.x))
      params.scheduler.for_each_item(params.problem, step, [&](const AttentionWork& work) { publish(work); });
    publish({});
  }

  // The whole warp must call each of the functions below.
  RL_DEVICE bool wait_for_item() const {
    pipeline_.consumer_wait();
    return ptx::keep_uniform(item().queries) != 0;
  }
  RL_DEVICE const AttentionWork& item() const {
    return *reinterpret_cast<const AttentionWork*>(pipeline_.data());
  }
  RL_DEVICE void skip() { pipeline_.advance(); }
  RL_DEVICE void release() {
    pipeline_.empty(pipeline_.stage()).arrive();
    pipeline_.advance();
  }

 private:
  RL_DEVICE void publish(const AttentionWork& work) {
    pipeline_.producer_acquire();
    *reinterpret_cast<AttentionWork*>(pipeline_.data()) = work;
    pipeline_.full(pipeline_.stage()).arrive();
    pipeline_.advance();
  }

  Pipeline pipeline_;
};

}  // namespace ridgeline::gpu
