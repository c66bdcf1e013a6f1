// The dense mainloop: wgmma reads both operands from the pipeline's stages, with one group of wgmmas kept in
// flight.
#pragma once

#include "backend/cuda/sm90/gemm/stage_reader.cuh"

namespace ridgeline::gpu {

// A narrow tile's wgmmas take about 100 cycles a stage, as do 25 instructions of one warp, so the inner loop
// holds nothing that can be done outside it.
template <class Traits>
class Mainloop : public StageReader<Traits> {
 public:
  using Accumulators = typename Traits::Accumulators;

  RL_DEVICE Mainloop(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                     Pipeline pipeline)
      : StageReader<Traits>(params, warp, position, pipeline), params_(params) {}

  // The hooks run while wgmmas are in flight: `run_deferred_store(i)` for each i below `deferred_stores`,
  // spread over the stages, and `during_last_stage` once all wgmmas are issued.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
    // Majorness is an immediate of wgmma. The loops are small beside the epilogue, so one kernel holds them
    // all.
    const bool a_mn = Traits::kAllowsMnMajorA && params_.loads[0].major == Major::kMn;
    const bool b_mn = Traits::kAllowsMnMajorB && params_.loads[1].major == Major::kMn;
    if (!a_mn && !b_mn) {
      run<false, false>(work, acc, deferred_stores, run_deferred_store, during_last_stage);
    } else if (!b_mn) {
      run<Traits::kAllowsMnMajorA, false>(work, acc, deferred_stores, run_deferred_store, during_last_stage);
    } else if (!a_mn) {
      run<false, Traits::kAllowsMnMajorB>(work, acc, deferred_stores, run_deferred_store, during_last_stage);
    } else {
      run<Traits::kAllowsMnMajorA, Traits::kAllowsMnMajorB>(work, acc, deferred_stores, run_deferred_store,
                                                            during_last_stage);
    }
  }

 private:
  // K-major steps along a row; MN-major steps down 16 rows.
  RL_DEVICE static constexpr int step_bytes(bool mn_major) {
    return mn_major ? kAtomBytes / kMmasPerStage : kStageKBytes / kMmasPerStage;
  }

  template <bool kMnMajorA, bool kMnMajorB, class DeferredStore, class DuringLast>
  RL_DEVICE void run(const WorkItem& work, Accumulators& acc, int deferred_stores,
                     DeferredStore& run_deferred_store, DuringLast& during_last_stage) {
#pragma unroll
    for (auto& block : acc) ptx::discard_registers(block);
    int in_flight = issue_stage<kMnMajorA, kMnMajorB>(acc, false);
    int remaining = work.k_end - work.k_begin - 1;
    const int stages_per_deferred_store = remaining / kMostDeferredStores;
#pragma unroll 1
    for (int deferred_store = 0;; ++deferred_store) {
      const int pause_at = deferred_store < deferred_stores ? remaining - stages_per_deferred_store : 0;
#pragma unroll 1
      for (; remaining > pause_at; --remaining) {
        const int previous = in_flight;
        in_flight = issue_stage<kMnMajorA, kMnMajorB>(acc, true);
        ptx::wgmma_wait<1>();
        this->release(previous);
      }
      if (deferred_store == deferred_stores) break;
      run_deferred_store(deferred_store);
    }
    during_last_stage();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& block : acc) ptx::pin_registers(block);
    this->release(in_flight);
    // Otherwise ptxas takes the whole loop for divergent, and moves its counters out of the uniform
    // registers.
    __syncwarp();
  }

  // Returns the index of the stage that it issued.
  template <bool kMnMajorA, bool kMnMajorB>
  RL_DEVICE int issue_stage(Accumulators& acc, bool accumulate) {
    const auto [stage, a, b] = this->wait_for_stage();
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kMmasPerStage; ++step) {
#pragma unroll
      for (int block = 0; block < Traits::kRowBlocks; ++block) {
        ptx::Wgmma<Traits::kDtype, Traits::kColumns>::template issue<kMnMajorA, kMnMajorB>(
            acc[block],
            ptx::swizzled_descriptor(ptx::advanced(a, block * kAtomBytes + step * step_bytes(kMnMajorA))),
            ptx::swizzled_descriptor(ptx::advanced(b, step * step_bytes(kMnMajorB))), accumulate || step > 0);
      }
    }
    ptx::wgmma_commit();
    this->advance();
    return stage;
  }

  const GemmParams& params_;
};

}  // namespace ridgeline::gpu
