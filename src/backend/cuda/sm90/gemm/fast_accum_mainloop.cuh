// The mainloop for FP8 operands whose scales cover all of K, where the caller allows the tensor cores' short
// accumulators to hold the whole sum. It is the dense mainloop, followed by the scales.
#pragma once

#include "backend/cuda/sm90/gemm/end_scales.cuh"
#include "backend/cuda/sm90/gemm/mainloop.cuh"
#include "backend/cuda/sm90/gemm/scale_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class FastAccumMainloop : public Mainloop<Traits> {
 public:
  RL_DEVICE FastAccumMainloop(const ScaledGemmParams& params, const ConsumerWarp& warp,
                              ClusterPosition position, Pipeline pipeline)
      : Mainloop<Traits>(params, warp, position, pipeline),
        params_(params),
        warp_(warp),
        chunks_(scale_pipeline(params, pipeline.first_stage())) {}

  template <class... Hooks>
  RL_DEVICE void multiply(const WorkItem& work, typename Traits::Accumulators& acc, Hooks&&... hooks) {
    Mainloop<Traits>::multiply(work, acc, hooks...);
    chunks_.consumer_wait();
    // This always holds. Behind a branch, ptxas scales the accumulators in place, and needs no more
    // registers.
    if (has_end_scales<Traits>(params_, 1))
      apply_end_scales<Traits>(params_, warp_, reinterpret_cast<const float*>(chunks_.data()), acc);
    chunks_.empty(chunks_.stage()).arrive();
    chunks_.advance();
    __syncwarp();
  }

  RL_DEVICE void skip(const WorkItem& work) {
    Mainloop<Traits>::skip(work);
    chunks_.advance();
  }

 private:
  const ScaledGemmParams& params_;
  const ConsumerWarp& warp_;
  Pipeline chunks_;
};

}  // namespace ridgeline::gpu
