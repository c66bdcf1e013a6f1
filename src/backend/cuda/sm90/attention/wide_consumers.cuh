// The consumers of a wide tile. The first computes the probabilities of the tile's 64 rows. It hands them
// through shared memory to the other two, which each multiply them by half of V's columns. A thread of one
// consumer holds the same rows and keys as that thread of the others, so it hands over its registers as they
// are.
#pragma once

#include "backend/cuda/common/attention/result_writer.cuh"
#include "backend/cuda/common/attention/score_rules.cuh"
#include "backend/cuda/sm90/attention/gemms.cuh"
#include "backend/cuda/sm90/attention/work_pipeline.cuh"

namespace ridgeline::gpu {

inline constexpr int kScoreConsumerRegisters = 104;
inline constexpr int kValueConsumerRegisters = 176;

// This thread's places in the one stage of the probability pipeline. After a tile's last block, the stage
// carries its RowTotals instead.
template <class Traits>
struct HandOver {
  static constexpr int kSteps = Traits::kKeys / kMmaK16;

  Pipeline pipeline = Traits::probability_pipeline();

  RL_DEVICE uint4& probabilities(int step) const {
    return reinterpret_cast<uint4*>(
        pipeline.first_stage())[step * kWarpgroupSize + threadIdx.x % kWarpgroupSize];
  }
  RL_DEVICE float2& rescale_factors() const {
    return reinterpret_cast<float2*>(pipeline.first_stage() +
                                     kSteps * kWarpgroupSize * sizeof(uint4))[threadIdx.x % kWarpgroupSize];
  }
  RL_DEVICE void send() {
    pipeline.full(0).arrive();
    pipeline.advance();
  }
  RL_DEVICE void release() {
    pipeline.empty(0).arrive();
    pipeline.advance();
  }
};

template <class Traits>
class ScoreConsumer {
 public:
  RL_DEVICE ScoreConsumer(const AttentionParams& params, const ThreadPlace& place)
      : params_(params), place_(place), qk_gemm_(params, place) {}

  RL_DEVICE void run() {
#pragma unroll 1
    for (WorkPipeline items(Traits::work_pipeline()); items.wait_for_item(); items.release()) {
      const ItemBlocks<Traits> blocks(items.item());
      if (blocks.begins_tile()) {
        qk_gemm_.begin_tile(items.item());
        softmax_.restart();
      }
#pragma unroll 1
      for (int block = blocks.begin; block < blocks.end; ++block) score(items.item(), blocks, block);
      if (!blocks.ends_tile()) continue;
      hand_over_.pipeline.producer_acquire();
      hand_over_.probabilities(0) = same_bits<uint4>(softmax_.totals());
      hand_over_.send();
    }
  }

 private:
  RL_DEVICE void score(const AttentionWork& work, const ItemBlocks<Traits>& blocks, int block) {
    typename Traits::Scores scores = {};
    qk_gemm_.wait_for_keys();
    pin(scores);
    ptx::wgmma_fence();
    qk_gemm_.issue(scores);
    ptx::wgmma_wait<0>();
    pin(scores);
    qk_gemm_.release(block == blocks.last_of_tile);
    const ScoreRules<Traits> rules(params_, place_.anew());
    const ScoreScale scale = rules.apply(work, block, blocks.is_clear(block), scores);
    softmax_.update_pivots(scores, scale);
    softmax_.exponentiate(scores, scale);
    const auto pair = [&](int i) {
      return ptx::round_pair<Traits::kDtype>(scores[2 * i], scores[2 * i + 1]);
    };
    hand_over_.pipeline.producer_acquire();
#pragma unroll
    for (int step = 0; step < HandOver<Traits>::kSteps; ++step)
      hand_over_.probabilities(step) = {pair(4 * step), pair(4 * step + 1), pair(4 * step + 2),
                                        pair(4 * step + 3)};
    hand_over_.rescale_factors() = {softmax_.rescale_factor(0), softmax_.rescale_factor(1)};
    hand_over_.send();
  }

  const AttentionParams& params_;
  const ThreadPlace& place_;
  QkGemm<Traits> qk_gemm_;
  OnlineSoftmax<Traits> softmax_;
  HandOver<Traits> hand_over_;
};

template <class Traits>
struct HalfOfValues : Traits {
  static constexpr int kHeadDimV = Traits::kHeadDimV / 2;
  using Accumulators = float[kHeadDimV / 2];
};

template <class Whole>
class ValueConsumer {
  using Traits = HalfOfValues<Whole>;

 public:
  RL_DEVICE ValueConsumer(const AttentionParams& params, const ThreadPlace& place)
      : params_(params), place_(place), pv_gemm_(place, first_column()) {}

  RL_DEVICE void run() {
    typename Traits::Accumulators acc = {};
#pragma unroll 1
    for (WorkPipeline items(Traits::work_pipeline()); items.wait_for_item(); items.release()) {
      const ItemBlocks<Traits> blocks(items.item());
#pragma unroll 1
      for (int block = blocks.begin; block < blocks.end; ++block)
        multiply(acc, block == blocks.first_of_tile);
      if (!blocks.ends_tile()) continue;
      hand_over_.pipeline.consumer_wait();
      const auto totals = same_bits<RowTotals>(hand_over_.probabilities(0));
      hand_over_.release();
      ResultWriter<Traits>(params_, place_.anew(), first_column()).write(items.item(), totals, acc);
    }
  }

 private:
  RL_DEVICE int first_column() const { return (place_.consumer - 1) * Traits::kHeadDimV; }

  RL_DEVICE void multiply(typename Traits::Accumulators& acc, bool begins_tile) {
    hand_over_.pipeline.consumer_wait();
    const float2 factors = hand_over_.rescale_factors();
    pv_gemm_.take_rounded([&](int step) { return hand_over_.probabilities(step); }, begins_tile);
    hand_over_.release();
    if (!begins_tile && ptx::any_lane(factors.x != 1 || factors.y != 1)) {
#pragma unroll
      for (int i = 0; i < Traits::kHeadDimV / 2; ++i) acc[i] *= half_of(i) == 0 ? factors.x : factors.y;
    }
    pin(acc);
    pv_gemm_.wait_for_values();
    ptx::wgmma_fence();
    pv_gemm_.issue(acc);
    ptx::wgmma_wait<0>();
    pin(acc);
    pv_gemm_.release();
  }

  const AttentionParams& params_;
  const ThreadPlace& place_;
  PvGemm<Traits> pv_gemm_;
  HandOver<Traits> hand_over_;
};

}  // namespace ridgeline::gpu
