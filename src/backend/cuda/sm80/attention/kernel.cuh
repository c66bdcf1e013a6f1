// FlashAttention on any GPU from Ampere on. A KV block's V loads during its QK GEMM, and the next block's K
// loads during its softmax and PV GEMM.
#pragma once

#include "backend/cuda/common/attention/result_writer.cuh"
#include "backend/cuda/common/attention/score_rules.cuh"
#include "backend/cuda/sm80/attention/gemms.cuh"
#include "backend/cuda/sm80/attention/loaders.cuh"

namespace ridgeline::gpu::portable {

template <class Traits>
RL_DEVICE void attend(const AttentionParams& params, const AttentionWork& work) {
  constexpr int kBands = Traits::kBands;
  const AttentionProblem& problem = params.problem;
  const auto place_of = [](int band) {
    return ThreadPlace{0, Traits::first_row(band), ptx::lane_index()}.anew();
  };
  const auto admit_copies = [] {
    ptx::wait_for_copied_words();
    __syncthreads();
  };
  load_queries<Traits>(params, work);
  load_block<Traits, false>(problem, work, work.block_begin);
  // In decoding most warps only copy.
  const bool has_rows = kBands > 1 || Traits::first_row(0) < params.scheduler.rows_of(work);
  OnlineSoftmax<Traits> softmaxes[kBands];
  typename Traits::Accumulators acc[kBands] = {};
#pragma unroll 1
  for (int block = work.block_begin; block < work.block_end; ++block) {
    admit_copies();
    load_block<Traits, true>(problem, work, block);
    typename Traits::Scores scores[kBands] = {};
    if (has_rows) qk_gemm<Traits>(scores);
    admit_copies();
    if (block + 1 < work.block_end) load_block<Traits, false>(problem, work, block + 1);
    if (!has_rows) continue;
    const bool clear = block >= work.clear_begin && block < work.clear_end && !problem.mask.present();
    ScoreScale scale = params.folded_scale;
    if (!clear || params.adjusts_scores) {
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        scale = ScoreRules<Traits>(params, place_of(band)).apply(work, block, clear, scores[band]);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      softmaxes[band].update_pivots(scores[band], scale);
      softmaxes[band].rescale(acc[band]);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) softmaxes[band].exponentiate(scores[band], scale);
    pv_gemm<Traits>(scores, acc);
  }
  if (!has_rows) return;
#pragma unroll
  for (int band = 0; band < kBands; ++band)
    ResultWriter<Traits>(params, place_of(band)).write(work, softmaxes[band].totals(), acc[band]);
}

template <class Traits>
__global__ void __launch_bounds__(kPortableAttentionThreads, Traits::kBlocksPerSm)
    portable_attention(const __grid_constant__ AttentionParams params) {
#pragma unroll 1
  for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
       step += static_cast<int>(gridDim.x))
    params.scheduler.for_each_item(params.problem, step,
                                   [&](const AttentionWork& item) { attend<Traits>(params, item); });
}

}  // namespace ridgeline::gpu::portable

namespace ridgeline::gpu {

template <int kTile>
const void* portable_attention_kernel(Dtype dtype) {
  if (dtype == Dtype::kFloat16)
    return reinterpret_cast<const void*>(
        &portable::portable_attention<portable::AttentionTraits<kTile, Dtype::kFloat16>>);
  return reinterpret_cast<const void*>(
      &portable::portable_attention<portable::AttentionTraits<kTile, Dtype::kBfloat16>>);
}

}  // namespace ridgeline::gpu
