// A consumer's loop. One block's scores and the block before's values are multiplied together, and
// then comes the softmax. The loop goes on from one tile into the next.
#pragma once

#include "backend/cuda/common/attention/result_writer.cuh"
#include "backend/cuda/common/attention/score_rules.cuh"
#include "backend/cuda/sm90/attention/gemms.cuh"
#include "backend/cuda/sm90/attention/ping_pong.cuh"
#include "backend/cuda/sm90/attention/work_pipeline.cuh"

namespace ridgeline::gpu {

template <class Traits>
class AttentionConsumer {
 public:
  RL_DEVICE AttentionConsumer(const AttentionParams& params, const ThreadPlace& place)
      : params_(params),
        place_(place),
        turns_(place.consumer, kTakesTurns ? params.consumers : 1),
        qk_gemm_(place),
        pv_gemm_(place),
        softmax_(params) {}

  RL_DEVICE void run() {
    typename Traits::Scores scores = {};
    typename Traits::Accumulators acc = {};
#pragma unroll 1
    for (; scored_.wait_for_item(); scored_.skip()) {
      const AttentionWork& work = scored_.item();
      const auto begin = static_cast<int>(ptx::keep_uniform(work.block_begin));
      const auto end = static_cast<int>(ptx::keep_uniform(work.block_end));
      const auto clear_begin = static_cast<int>(ptx::keep_uniform(work.clear_begin));
      const auto clear_end = static_cast<int>(ptx::keep_uniform(work.clear_end));
      const int plain_end = params_.adjusts_scores ? 0 : min(clear_end, end);
      qk_gemm_.begin_tile();
      int block = begin;
#pragma unroll 1
      do {
        multiply(scores, acc, has_sums_, block + 1 == end);
        if (params_.adjusts_scores) rules().scale_cap_and_mask(work, block, scores);
        if (block < clear_begin || block >= clear_end) rules().cut(work, block, scores);
        const RowTotals before = softmax_.totals();
        if (block == begin) softmax_.restart();
        weigh(scores, acc, has_sums_, block == begin);
        if (block == begin) {
          finish_tile(before, acc);
        } else {
          softmax_.shrink(acc);
        }
        pin(acc);
        // Most blocks need none of those branches, which would take a tenth of their time.
#pragma unroll 1
        for (++block; block >= clear_begin && block < plain_end; ++block) {
          multiply(scores, acc, true, block + 1 == end);
          weigh(scores, acc, true, false);
          softmax_.shrink(acc);
          pin(acc);
        }
      } while (block < end);
    }

    if (has_sums_) {
      pv_gemm_.wait_for_values();
      ptx::wgmma_fence();
      pv_gemm_.issue(acc);
      ptx::wgmma_wait<0>();
      pin(acc);
      ResultWriter<Traits>(params_, place_.anew())
          .template write<Traits::kHasReductionBuffer>(summed_.item(), softmax_.totals(), acc);
    }
    turns_.finish();
  }

 private:
  static constexpr bool kTakesTurns = Traits::kConsumers > 1 && Traits::kOverlap != Overlap::kAmongConsumers;

  // As ptx::pin_registers. With that loop in this kernel, nvcc leaves the larger arrays in local memory.
  template <int kCount>
  RL_DEVICE static void pin(float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = ptx::opaque_copy(values[i]);
  }

  RL_DEVICE ScoreRules<Traits> rules() const { return {params_, place_.anew()}; }

  // Returns with the scores made. A kernel's first block has no weights before it, so its sums are garbage,
  // which is dropped: ptxas serialises a wgmma that a branch may skip.
  RL_DEVICE void multiply(typename Traits::Scores& scores, typename Traits::Accumulators& acc,
                          bool has_weights, bool ends_tile) {
    if (has_weights) pv_gemm_.wait_for_values();
    if constexpr (Traits::kOverlap == Overlap::kAmongConsumers) {
      ptx::wgmma_fence();
      pv_gemm_.issue(acc);
      qk_gemm_.wait_for_keys();
      ptx::wgmma_wait<0>();
      pin(acc);
      ptx::discard_registers(scores);
      ptx::wgmma_fence();
      qk_gemm_.issue(scores);
      if (has_weights) pv_gemm_.release();
      ptx::wgmma_wait<0>();
    } else {
      qk_gemm_.wait_for_keys();
      if constexpr (Traits::kOverlap == Overlap::kProductsInTurn) turns_.wait();
      ptx::wgmma_fence();
      qk_gemm_.issue(scores);
      ptx::wgmma_fence();
      pv_gemm_.issue(acc);
      if constexpr (Traits::kOverlap == Overlap::kProductsInTurn) turns_.pass();
      ptx::wgmma_wait<1>();
    }
    pin(scores);
    qk_gemm_.release(ends_tile);
  }

  // Returns with the sums made too.
  RL_DEVICE void weigh(typename Traits::Scores& scores, typename Traits::Accumulators& acc, bool has_weights,
                       bool begins_tile) {
    softmax_.raise_pivots(scores);
    if constexpr (Traits::kOverlap == Overlap::kExponentialsInTurn) {
      constexpr int kInTurn = Traits::kKeys / 2 * 3 / 4;  // The rest cover the barrier's delay.
      turns_.wait();
      softmax_.template weigh<0, kInTurn>(scores);
      const RowTotals so_far = softmax_.totals();
      turns_.pass_after(so_far.rows[0].sum + so_far.rows[1].sum);
      softmax_.template weigh<kInTurn>(scores);
    } else {
      softmax_.weigh(scores);
    }
    if constexpr (Traits::kOverlap != Overlap::kAmongConsumers) {
      pin(scores);
      ptx::wgmma_wait<0>();
      pin(acc);
      if (has_weights) pv_gemm_.release();
    }
    pv_gemm_.take(scores, begins_tile);
  }

  // Of the tile before the one being scored.
  RL_DEVICE void finish_tile(const RowTotals& totals, typename Traits::Accumulators& acc) {
    if (has_sums_) {
      ResultWriter<Traits>(params_, place_.anew()).template write<false>(summed_.item(), totals, acc);
      summed_.release();
    }
    has_sums_ = true;
  }

  const AttentionParams& params_;
  const ThreadPlace& place_;
  const Turns turns_;
  WorkPipeline scored_{Traits::work_pipeline()};
  WorkPipeline summed_{Traits::work_pipeline()};
  QkGemm<Traits> qk_gemm_;
  PvGemm<Traits> pv_gemm_;
  OnlineSoftmax<Traits> softmax_;
  bool has_sums_ = false;
};

}  // namespace ridgeline::gpu
