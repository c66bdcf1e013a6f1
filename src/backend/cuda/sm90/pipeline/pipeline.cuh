// A multi-stage pipeline in shared memory, which producers fill and consumers drain, as in CUTLASS's
// PipelineTmaAsync.
#pragma once

#include <cstddef>

#include "backend/cuda/common/sync/barrier.cuh"
#include "core/arithmetic.h"

namespace ridgeline::gpu {

// Each role keeps its own copy, which holds its stage index and phase. Those carry over from one tile to the
// next.
class Pipeline {
 public:
  static constexpr int kBarrierBytesPerStage = 2 * sizeof(Barrier);

  RL_DEVICE Pipeline(std::byte* stages, int stage_bytes, Barrier* barriers, FastDivisor stage_count)
      : stages_(stages), stage_bytes_(stage_bytes), barriers_(barriers), stage_count_(stage_count) {}

  // One thread in each of `warps` warps calls this. A warp initialises only one barrier at a time, so the
  // stages are spread over the warps.
  RL_DEVICE void initialise(int warp, int warps, int producers, int releases) {
#pragma unroll 1
    for (int stage = warp; stage < size(); stage += warps) {
      full(stage).initialise(producers);
      empty(stage).initialise(releases);
    }
  }

  RL_DEVICE int size() const { return stage_count_.divisor(); }
  RL_DEVICE int stage() const { return stage_; }
  RL_DEVICE bool has_lapped() const { return laps_ != 0; }
  RL_DEVICE std::byte* data() const { return stages_ + offset(); }
  RL_DEVICE std::byte* first_stage() const { return stages_; }
  RL_DEVICE uint32_t offset() const { return stage_ * stage_bytes_; }
  RL_DEVICE Barrier& full(int stage) const { return barriers_[2 * stage]; }
  RL_DEVICE Barrier& empty(int stage) const { return barriers_[2 * stage + 1]; }

  RL_DEVICE void consumer_wait() const { full(stage_).wait(laps_ & 1); }
  RL_DEVICE void producer_acquire() const { empty(stage_).wait(~laps_ & 1); }

  RL_DEVICE void advance() {
    if (++stage_ == size()) {
      stage_ = 0;
      ++laps_;
    }
  }
  RL_DEVICE void skip(int count) {
    const auto [laps, stage] = stage_count_.divide(stage_ + count);
    stage_ = stage;
    laps_ += laps;
  }

  // A block must not exit while another can still signal it, so its producer waits for the last releases.
  RL_DEVICE void drain() {
    for (int i = 0; i < size(); ++i, advance()) producer_acquire();
  }

 private:
  std::byte* stages_;
  int stage_bytes_;
  Barrier* barriers_;
  FastDivisor stage_count_;
  int stage_ = 0;
  uint32_t laps_ = 0;
};

}  // namespace ridgeline::gpu
