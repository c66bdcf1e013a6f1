// The work items of a GEMM without groups. They follow from the launch's parameters alone, so every warp role
// computes them for itself.
#pragma once

#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"

namespace ridgeline::gpu {

class DenseWork {
 public:
  RL_DEVICE DenseWork(const GemmParams& params, ClusterPosition position, std::byte* /*shared*/)
      : scheduler_(params.scheduler), position_(position) {}

  // Calls visit(work, is last). The grid is (cluster size, clusters, 1), so a block's x is its rank.
  template <bool kWholeWarp, class Visit>
  RL_DEVICE void for_each(Visit&& visit) const {
    const auto stride = static_cast<int>(gridDim.y);
#pragma unroll 1
    for (auto step = static_cast<int>(blockIdx.y); step < scheduler_.step_count(); step += stride) {
      visit(scheduler_.work_at(step, position_), step + stride >= scheduler_.step_count());
    }
  }

  RL_DEVICE static WorkItem recalled(const WorkItem& work) { return work; }
  RL_DEVICE static void finish(const ConsumerWarp& /*warp*/) {}

 private:
  const DenseScheduler& scheduler_;
  const ClusterPosition position_;
};

}  // namespace ridgeline::gpu
