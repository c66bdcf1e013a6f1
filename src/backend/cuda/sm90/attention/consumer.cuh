// The mainloop of an attention consumer warpgroup. It issues one KV block's QK GEMM together with the
// previous block's PV GEMM, and then runs the softmax. It goes from one tile into the next without draining.
#pragma once

#include <type_traits>

#include "backend/cuda/common/attention/result_writer.cuh"
#include "backend/cuda/common/attention/score_rules.cuh"
#include "backend/cuda/sm90/attention/cluster_reduction.cuh"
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
        ping_pong_(place.consumer, kPingPong ? params.consumers : 1),
        qk_gemm_(params, place),
        pv_gemm_(place) {}

  RL_DEVICE void run() {
    typename Traits::Scores scores = {};
    typename Traits::Accumulators acc = {};
#pragma unroll 1
    for (; qk_work_.wait_for_item(); qk_work_.skip()) {
      const AttentionWork& work = qk_work_.item();
      const ItemBlocks<Traits> blocks(work);
      const int plain_end = params_.adjusts_scores ? 0 : min(blocks.clear_end, blocks.end);
      if (blocks.begins_tile()) {
        qk_gemm_.begin_tile(work);
      } else {
        pv_work_.release();  // The tile's result is written from its last item.
      }
      int block = blocks.begin;
#pragma unroll 1
      do {
        const bool is_first = block == blocks.first_of_tile;
        multiply(scores, acc, has_acc_, is_first, block == blocks.last_of_tile);
        const ScoreScale scale = apply_rules(work, block, blocks.is_clear(block), scores);
        const RowTotals before = softmax_.totals();
        if (is_first) softmax_.restart();
        softmax_.update_pivots(scores, scale);
        run_softmax(scores, scale, acc, has_acc_, is_first);
        if constexpr (Traits::kOverlap != Overlap::kAmongConsumers) {
          if (is_first) {
            finish_tile(before, acc);
          } else {
            softmax_.rescale(acc);
          }
        }
        pin(acc);
        // Most KV blocks need none of the branches above, which would take a tenth of their time.
#pragma unroll 1
        for (++block; block >= blocks.clear_begin && block < plain_end; ++block) {
          multiply(scores, acc, true, false, block == blocks.last_of_tile);
          softmax_.check_pivots(scores, qk_gemm_.scale());
          run_softmax(scores, qk_gemm_.scale(), acc, true, false);
          if constexpr (Traits::kOverlap != Overlap::kAmongConsumers) softmax_.rescale(acc);
          pin(acc);
        }
      } while (block < blocks.end);
    }

    if (has_acc_) {
      pv_gemm_.wait_for_values();
      ptx::wgmma_fence();
      pv_gemm_.issue(acc);
      ptx::wgmma_wait<0>();
      pin(acc);
      ResultWriter<Traits>(params_, place_.anew())
          .template write<Reduction>(pv_work_.item(), softmax_.totals(), acc);
    }
    ping_pong_.finish();
  }

 private:
  using Reduction = std::conditional_t<Traits::kHasReductionBuffer, ClusterReduction<Traits>, void>;

  static constexpr bool kPingPong = Traits::kConsumers > 1 && Traits::kOverlap != Overlap::kAmongConsumers;

  RL_DEVICE ScoreScale apply_rules(const AttentionWork& work, int block, bool clear,
                                   typename Traits::Scores& scores) const {
    const ScoreRules<Traits> rules(params_, place_.anew());
    if constexpr (Traits::kFp8Scores) return rules.apply(work, block, clear, qk_gemm_.scale(), scores);
    return rules.apply(work, block, clear, scores);
  }

  // Issues both GEMMs, and returns once the scores are complete. The kernel's first block has no
  // probabilities before it, so its PV GEMM makes garbage, which is dropped: ptxas serialises a wgmma that a
  // branch may skip.
  RL_DEVICE void multiply(typename Traits::Scores& scores, typename Traits::Accumulators& acc,
                          bool has_probabilities, bool begins_tile, bool ends_tile) {
    if (has_probabilities) pv_gemm_.wait_for_values();
    if constexpr (Traits::kOverlap == Overlap::kAmongConsumers) {
      ptx::wgmma_fence();
      pv_gemm_.issue(acc);
      qk_gemm_.wait_for_keys();
      ptx::wgmma_wait<0>();
      pin(acc);
      if (begins_tile) finish_tile(softmax_.totals(), acc);  // This is when the most registers are free.
      ptx::discard_registers(scores);
      ptx::wgmma_fence();
      qk_gemm_.issue(scores);
      if (has_probabilities) pv_gemm_.release();
      ptx::wgmma_wait<0>();
    } else {
      qk_gemm_.wait_for_keys();
      if constexpr (Traits::kOverlap == Overlap::kPingPongGemms) ping_pong_.wait();
      ptx::wgmma_fence();
      qk_gemm_.issue(scores);
      ptx::wgmma_fence();
      pv_gemm_.issue(acc);
      if constexpr (Traits::kOverlap == Overlap::kPingPongGemms) ping_pong_.pass();
      ptx::wgmma_wait<1>();
    }
    pin(scores);
    qk_gemm_.release(ends_tile);
  }

  // Runs the rest of the softmax, and returns once the PV GEMM's accumulators are complete too.
  RL_DEVICE void run_softmax(typename Traits::Scores& scores, ScoreScale scale,
                             typename Traits::Accumulators& acc, bool has_probabilities, bool begins_tile) {
    // Only in this mode are the accumulators already complete.
    if constexpr (Traits::kOverlap == Overlap::kAmongConsumers) softmax_.rescale(acc);
    if constexpr (Traits::kOverlap == Overlap::kPingPongExponentials) {
      // The remaining exponentials hide the barrier's latency.
      constexpr int kBeforePass = Traits::kKeys / 2 * 3 / 4;
      ping_pong_.wait();
      softmax_.template exponentiate<0, kBeforePass>(scores, scale);
      const RowTotals so_far = softmax_.totals();
      ping_pong_.pass_after(so_far.rows[0].sum + so_far.rows[1].sum);
      softmax_.template exponentiate<kBeforePass>(scores, scale);
    } else {
      softmax_.exponentiate(scores, scale);
    }
    if constexpr (Traits::kOverlap != Overlap::kAmongConsumers) {
      pin(scores);
      ptx::wgmma_wait<0>();
      pin(acc);
      if (has_probabilities) pv_gemm_.release();
    }
    pv_gemm_.take(scores, begins_tile);
  }

  // Writes the result of the tile before the one whose scores are being computed.
  RL_DEVICE void finish_tile(const RowTotals& totals, typename Traits::Accumulators& acc) {
    if (has_acc_) {
      ResultWriter<Traits>(params_, place_.anew()).write(pv_work_.item(), totals, acc);
      pv_work_.release();
    }
    has_acc_ = true;
  }

  const AttentionParams& params_;
  const ThreadPlace& place_;
  const AttentionPingPong<Traits::kConsumers> ping_pong_;
  WorkPipeline qk_work_{Traits::work_pipeline()};
  WorkPipeline pv_work_{Traits::work_pipeline()};
  QkGemm<Traits> qk_gemm_;
  PvGemm<Traits> pv_gemm_;
  OnlineSoftmax<Traits> softmax_;
  bool has_acc_ = false;
};

}  // namespace ridgeline::gpu
