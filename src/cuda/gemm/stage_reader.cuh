// A consumer warp's view of the ring: where wgmma finds its operands, and how a stage is given back.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/traits.cuh"
#include "cuda/pipeline/ring.cuh"
#include "cuda/ptx/execution.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ridgeline::gpu {

inline constexpr int kMmasPerStage = 4;
inline constexpr int kSlabBytes = kMmaRows * kStageDepthBytes;

struct Stage {
  int index;
  uint32_t a;  // Origins, as ptx::tile_origin makes them.
  uint32_t b;
};

template <class Traits>
class StageReader {
 public:
  RL_DEVICE StageReader(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                        Ring ring)
      : ring_(ring), gathers_(params.gathers) {
    const uint32_t stage = ptx::shared_address(ring.first_stage());
    first_a_ = ptx::keep_uniform(ptx::tile_origin(stage + warp.consumer_row * kStageDepthBytes, kSlabBytes));
    first_b_ = ptx::keep_uniform(ptx::tile_origin(stage + params.layout.a_bytes, kSlabBytes));
    const int sharers = params.scheduler.cluster().tiles();
    first_release_ = ptx::keep(
        warp.lane < sharers ? ptx::address_in_block(&ring.empty(0), position.split * sharers + warp.lane)
                            : 0);
  }

  // Each warp releases a stage to every block that may write into it, one lane a block.
  RL_DEVICE static int releases_per_stage(ClusterShape cluster) {
    return Traits::kWarpsPerTile * cluster.tiles();
  }

  // Steps over a tile that the other consumer takes.
  RL_DEVICE void skip(const WorkItem& work) { ring_.skip(work.k_end - work.k_begin); }

  // For a tile in which this consumer has nothing to multiply, though the ring counts on it.
  RL_DEVICE void sit_out(const WorkItem& work) {
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k) sit_out_stage();
  }

 protected:
  RL_DEVICE void sit_out_stage() {
    ring_.wait_until_full();
    __syncwarp();  // A lane that fell a lap behind would misread the parity.
    release(ring_.stage());
    ring_.advance();
  }

  RL_DEVICE Stage wait_for_stage() const {
    const Stage stage{ring_.stage(), ptx::advanced(first_a_, ring_.offset()),
                      ptx::advanced(first_b_, ring_.offset())};
    ring_.wait_until_full();
    if (Traits::kGrouped && gathers_) fence_async_proxy();  // Gathered rows come by cp.async.
    return stage;
  }
  RL_DEVICE int stage_index() const { return ring_.stage(); }
  RL_DEVICE const std::byte* stage_data() const { return ring_.data(); }
  // For a ring whose stages wait for every lane, and that no other block writes into.
  RL_DEVICE void release_by_lane(int stage) const { ring_.empty(stage).arrive(); }
  RL_DEVICE void advance() { ring_.advance(); }
  RL_DEVICE void skip(int stages) { ring_.skip(stages); }
  RL_DEVICE void release(int stage) const {
    if (first_release_ != 0) ptx::arrive_remotely(first_release_ + stage * Ring::kBarrierBytesPerStage);
  }

 private:
  Ring ring_;
  const bool& gathers_;
  uint32_t first_a_;  // Origins in the first stage.
  uint32_t first_b_;
  uint32_t first_release_;  // The first stage's barrier in the block that this lane signals, or 0.
};

}  // namespace ridgeline::gpu
