// A consumer's loop. One block's scores and the block before's values are multiplied together, and the
// softmax runs under the second of those products and under both of the other consumer's. The loop goes on
// from one tile into the next.
#pragma once

#include "cuda/attention/products.cuh"
#include "cuda/attention/result_writer.cuh"
#include "cuda/attention/score_rules.cuh"
#include "cuda/attention/work_ring.cuh"

namespace ridgeline::gpu {

// Consumers issue their products in turn. Left alone, they would fall into step, and leave the tensor cores
// idle through both softmaxes.
class Turns {
 public:
  RL_DEVICE Turns(int consumer, bool shared) : consumer_(consumer), shared_(shared) {
    if (consumer == 1) pass();
  }

  RL_DEVICE void wait() const {
    if (shared_) ptx::named_barrier_sync(kFirstBarrier + consumer_, kThreads);
  }
  RL_DEVICE void pass() const {
    if (shared_) ptx::named_barrier_arrive(kFirstBarrier + (consumer_ ^ 1), kThreads);
  }
  RL_DEVICE void finish() const {
    if (consumer_ == 0) wait();
  }

 private:
  static constexpr int kFirstBarrier = 1;  // Barrier 0 is __syncthreads.
  static constexpr int kThreads = kAttentionConsumers * kWarpgroupSize;

  int consumer_;
  bool shared_;
};

// As ptx::pin_registers. With that loop in this kernel, nvcc leaves the larger arrays in local memory.
template <int kCount>
RL_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = ptx::opaque_copy(values[i]);
}

template <int kCount>
RL_DEVICE void clear(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = 0;
}

template <class Traits>
RL_DEVICE void consume_attention(const AttentionParams& params, const ThreadPlace& place) {
  WorkRing scored(Traits::work_ring());
  WorkRing summed(Traits::work_ring());
  ScoreProduct<Traits> score_product(place);
  ValueProduct<Traits> value_product(place);
  OnlineSoftmax<Traits> softmax(params);
  typename Traits::Scores scores;
  typename Traits::Sums sums;
  clear(scores);
  clear(sums);
  // wgmma reads through another path than gathered rows were written by.
  const auto admit_gathered = [&] {
    if (params.problem.ragged()) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  };

  if (!scored.wait_for_item()) return;
  const Turns turns(place.consumer, params.consumers > 1);
  bool has_sums = false;
#pragma unroll 1
  do {
    const AttentionWork& work = scored.item();
    const auto block_begin = static_cast<int>(ptx::keep_uniform(work.block_begin));
    const auto block_end = static_cast<int>(ptx::keep_uniform(work.block_end));
    const auto clear_begin = static_cast<int>(ptx::keep_uniform(work.clear_begin));
    const auto clear_end = static_cast<int>(ptx::keep_uniform(work.clear_end));
    score_product.begin_tile();
    int block = block_begin;
#pragma unroll 1
    do {
      score_product.wait_for_keys();
      value_product.wait_for_values();
      admit_gathered();
      turns.wait();
      ptx::wgmma_fence();
      score_product.issue(scores);
      ptx::wgmma_fence();
      value_product.issue(sums);
      turns.pass();

      ptx::wgmma_wait<1>();
      pin(scores);
      score_product.release(block + 1 == block_end);
      const RowTotals before = softmax.totals();
      if (block == block_begin) [[unlikely]]
        softmax.restart();
      if (params.adjusts_scores) [[unlikely]]
        ScoreRules<Traits>(params, place.anew()).scale_cap_and_mask(work, block, scores);
      if (block < clear_begin || block >= clear_end) [[unlikely]]
        ScoreRules<Traits>(params, place.anew()).cut(work, block, scores);
      softmax.weigh(scores);
      pin(scores);

      ptx::wgmma_wait<0>();
      pin(sums);
      value_product.release();
      value_product.take(scores, block == block_begin);
      if (block == block_begin) [[unlikely]] {
        if (has_sums) {
          ResultWriter<Traits>(params, place.anew()).write(summed.item(), before, sums);
          summed.release();
        }
      } else {
        softmax.shrink(sums);
      }
      pin(sums);
    } while (++block < block_end);
    has_sums = true;
    scored.skip();
  } while (scored.wait_for_item());

  value_product.wait_for_values();
  admit_gathered();
  ptx::wgmma_fence();
  value_product.issue(sums);
  ptx::wgmma_wait<0>();
  pin(sums);
  ResultWriter<Traits>(params, place.anew()).write(summed.item(), softmax.totals(), sums);
  turns.finish();
}

}  // namespace ridgeline::gpu
