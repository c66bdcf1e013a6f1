// Ping-pong scheduling: named barriers let consumers through one phase of their mainloop one at a time.
// Otherwise they would fall into step, and leave the tensor cores idle during their softmaxes.
#pragma once

#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

template <int kMostConsumers>
class AttentionPingPong {
 public:
  RL_DEVICE AttentionPingPong(int consumer, int consumers)
      : own_(kFirstBarrier + consumer),
        next_(consumer + 1 == consumers ? kFirstBarrier : own_ + 1),
        shared_(consumers > 1) {
    if (next_ == kFirstBarrier) pass();
  }

  RL_DEVICE void wait() const {
    with_constant(own_, [](int id) { ptx::named_barrier_sync(id, kThreads); });
  }
  RL_DEVICE void pass() const {
    with_constant(next_, [](int id) { ptx::named_barrier_arrive(id, kThreads); });
  }
  // Passes once `result` is computed. ptxas would move a barrier ahead of arithmetic that it does not depend
  // on.
  RL_DEVICE void pass_after(float result) const {
    if (shared_)
      ptx::named_barrier_arrive(next_ + static_cast<int>(ptx::zero_from(same_bits<uint32_t>(result))),
                                kThreads);
  }
  // Consumes the last consumer's final arrival, so that no barrier is left half complete.
  RL_DEVICE void finish() const {
    if (own_ == kFirstBarrier) wait();
  }

 private:
  static constexpr int kFirstBarrier = 1;  // Barrier 0 is __syncthreads.
  static constexpr int kThreads = 2 * kWarpgroupSize;

  // A barrier's number takes a register unless it is a constant.
  template <class Use>
  RL_DEVICE void with_constant(int id, Use&& use) const {
#pragma unroll
    for (int constant = kFirstBarrier; constant < kFirstBarrier + kMostConsumers; ++constant) {
      if (shared_ && id == constant) use(constant);
    }
  }

  int own_;
  int next_;
  bool shared_;
};

}  // namespace ridgeline::gpu
