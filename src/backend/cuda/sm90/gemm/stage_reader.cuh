// A consumer warp's view of the pipeline: where wgmma finds its operands, and how a stage is released.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

inline constexpr int kMmasPerStage = 4;
inline constexpr int kAtomBytes = kMmaRows * kStageKBytes;

struct Stage {
  int index;
  uint32_t a;  // The origins of A and B, as ptx::tile_origin makes them.
  uint32_t b;
};

template <class Traits>
class StageReader {
 public:
  RL_DEVICE StageReader(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                        Pipeline pipeline)
      : pipeline_(pipeline), gathers_(params.gathers) {
    const uint32_t stage = ptx::shared_address(pipeline.first_stage());
    first_a_ = ptx::keep_uniform(ptx::tile_origin(stage + warp.consumer_row * kStageKBytes, kAtomBytes));
    first_b_ = ptx::keep_uniform(ptx::tile_origin(stage + params.layout.a_bytes, kAtomBytes));
    const int sharers = params.scheduler.cluster().tiles();
    first_release_ = ptx::keep(
        warp.lane < sharers ? ptx::address_in_block(&pipeline.empty(0), position.split * sharers + warp.lane)
                            : 0);
  }

  // Each warp releases a stage to every block that may write into it, one lane a block.
  RL_DEVICE static int releases_per_stage(ClusterShape cluster) {
    return Traits::kWarpsPerTile * cluster.tiles();
  }

  // Steps over a tile that the other consumer takes.
  RL_DEVICE void skip(const WorkItem& work) { pipeline_.skip(work.k_end - work.k_begin); }

  // Waits for and releases the stages of a tile in which this consumer has nothing to multiply, since the
  // pipeline counts its releases.
  RL_DEVICE void sit_out(const WorkItem& work) {
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k) sit_out_stage();
  }

 protected:
  RL_DEVICE void sit_out_stage() {
    pipeline_.consumer_wait();
    __syncwarp();  // A lane that fell a lap behind would misread the parity.
    release(pipeline_.stage());
    pipeline_.advance();
  }

  RL_DEVICE Stage wait_for_stage() const {
    const Stage stage{pipeline_.stage(), ptx::advanced(first_a_, pipeline_.offset()),
                      ptx::advanced(first_b_, pipeline_.offset())};
    pipeline_.consumer_wait();
    if (Traits::kGrouped && gathers_) fence_async_proxy();  // Gathered rows come by cp.async.
    return stage;
  }
  RL_DEVICE int stage_index() const { return pipeline_.stage(); }
  RL_DEVICE const std::byte* stage_data() const { return pipeline_.data(); }
  // Releases a stage whose empty barrier counts every lane, and that no other block writes into.
  RL_DEVICE void release_by_lane(int stage) const { pipeline_.empty(stage).arrive(); }
  RL_DEVICE void advance() { pipeline_.advance(); }
  RL_DEVICE void skip(int stages) { pipeline_.skip(stages); }
  RL_DEVICE void release(int stage) const {
    if (first_release_ != 0) ptx::arrive_remotely(first_release_ + stage * Pipeline::kBarrierBytesPerStage);
  }

 private:
  Pipeline pipeline_;
  const bool& gathers_;
  uint32_t first_a_;  // The origins of A and B in the first stage.
  uint32_t first_b_;
  uint32_t first_release_;  // The first stage's barrier in the block that this lane signals, or 0.
};

}  // namespace ridgeline::gpu
