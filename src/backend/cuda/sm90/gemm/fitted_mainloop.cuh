// The mainloop of a mixed tile for 16-bit weights, which wgmma reads from shared memory. A's rows lie along
// wgmma's N, which may be any multiple of 8, so the tile's height can be fitted to the GEMM's.
#pragma once

#include "backend/cuda/sm90/gemm/stage_reader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class FittedMainloop : public StageReader<Traits> {
 public:
  using Accumulators = typename Traits::Accumulators;

  RL_DEVICE FittedMainloop(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                           Pipeline pipeline)
      : StageReader<Traits>(params, warp, position, pipeline),
        own_weights_(warp.index * kWarpRows / kMmaRows * kAtomBytes) {}

  // The hooks are those of Mainloop::multiply.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
    for (int deferred_store = 0; deferred_store < deferred_stores; ++deferred_store)
      run_deferred_store(deferred_store);
#pragma unroll
    for (float& sum : acc) sum = 0.0F;
    ptx::pin_registers(acc);
    run<kLeastFittedRows, Traits::kRows>(work, acc);
    ptx::pin_registers(acc);
    during_last_stage();
    __syncwarp();
  }

 private:
  // N is an immediate of wgmma, so each height has a loop of its own, which is found by bisection.
  template <int kLeast, int kMost>
  RL_DEVICE void run(const WorkItem& work, Accumulators& acc) {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 2 / kFittedRowStep * kFittedRowStep;
      work.valid_rows <= kMiddle ? run<kLeast, kMiddle>(work, acc)
                                 : run<kMiddle + kFittedRowStep, kMost>(work, acc);
    } else {
      auto& used = reinterpret_cast<float (&)[kMost / 2]>(acc);
      int in_flight = -1;
#pragma unroll 1
      for (int k = work.k_begin; k < work.k_end; ++k, this->advance()) {
        const auto [stage, a, b] = this->wait_for_stage();
        ptx::wgmma_fence();
#pragma unroll
        for (int bytes = 0; bytes < kStageKBytes; bytes += kStageKBytes / kMmasPerStage) {
          ptx::Wgmma<Traits::kDtype, kMost>::template issue<false, false>(
              used, ptx::swizzled_descriptor(ptx::advanced(b, own_weights_ + bytes)),
              ptx::swizzled_descriptor(ptx::advanced(a, bytes)), true);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (in_flight >= 0) this->release(in_flight);
        in_flight = stage;
      }
      ptx::wgmma_wait<0>();
      this->release(in_flight);
    }
  }

  const int own_weights_;  // Where this consumer's rows of B start, in bytes.
};

}  // namespace ridgeline::gpu
