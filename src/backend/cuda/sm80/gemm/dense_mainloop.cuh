// The portable GEMM's mainloop for operands that have no scales.
#pragma once

#include "backend/cuda/sm80/gemm/fragments.cuh"
#include "backend/cuda/sm80/gemm/loaders.cuh"

namespace ridgeline::gpu::portable {

// Fragments are read a step ahead. So a stage is free once its last step begins, and one barrier there both
// releases it and admits the next.
template <class Traits>
RL_DEVICE void dense_mainloop(const GemmParams& params, const WorkItem& work,
                              typename Traits::Accumulators& acc) {
  static_assert(Traits::kSteps % 2 == 0);
  StageLoader<Traits> loader(params, work);
  loader.load_first(Traits::kStages);
  ptx::wait_for_copied_words<Traits::kStages - 1>();
  __syncthreads();

  uint32_t stage = Traits::first_stage();
  Fragments<Traits> fragments[2];
  const auto read = [&](int step) {
    fragments[step % 2].load_a(stage, step);
    fragments[step % 2].load_b(stage, step);
  };
  read(0);
#pragma unroll 1
  for (int left = work.k_end - work.k_begin; left > 0; --left) {
#pragma unroll
    for (int step = 1; step < Traits::kSteps; ++step) {
      read(step);
      fragments[(step - 1) % 2].multiply(acc);
    }
    ptx::wait_for_copied_words<Traits::kStages - 2>();
    __syncthreads();
    const uint32_t released = stage;
    stage = loader.after(stage);
    read(0);
    loader.load_next(released);
    fragments[1].multiply(acc);
  }
}

}  // namespace ridgeline::gpu::portable
