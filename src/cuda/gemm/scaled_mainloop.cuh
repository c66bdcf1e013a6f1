// A consumer's products of scaled operands. Each stage is summed from zero and then promoted: multiplied by
// its scales and added to the fp32 sums. That also bounds the error of FP8 tensor cores, which keep about 14
// bits.
#pragma once

#include <type_traits>

#include "cuda/gemm/scale_loader.cuh"
#include "cuda/gemm/stage_reader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class ScaledMainloop : public StageReader<Traits> {
 public:
  using Sums = typename Traits::Sums;

  RL_DEVICE ScaledMainloop(const ScaledGemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                           Ring ring)
      : StageReader<Traits>(params, warp, position, ring),
        params_(params),
        warp_(warp),
        chunks_(scale_ring(params, ring.first_stage())) {}

  // The hooks are those of Mainloop::multiply.
  template <class DoChore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Sums& sums, int chores, DoChore&& do_chore,
                          DuringLast&& during_last_stage) {
#pragma unroll
    for (auto& block : sums) {
#pragma unroll
      for (float& sum : block) sum = 0.0F;
    }
    if (params_.scale_feeds[1].entry_rows == 1) {
      run<ColumnFactors>(work, sums, chores, do_chore);
    } else {
      run<GroupFactors>(work, sums, chores, do_chore);
    }
    during_last_stage();
    __syncwarp();
  }

 private:
  // A stage is multiplied in passes, each of 64 rows by this many columns.
  static constexpr int kPassColumns = Traits::kPassColumns;
  static constexpr int kPassesPerBlock = Traits::kColumns / kPassColumns;
  static constexpr int kPasses = Traits::kRowBlocks * kPassesPerBlock;
  static constexpr int kGroupsPerPass = kPassColumns / Traits::kScaleGroup;
  using Partial = float[kPassColumns / 2];

  // What a pass's partial sums are multiplied by, where groups of columns share a scale.
  struct GroupFactors {
    float factors[2][kGroupsPerPass];

    GroupFactors() = default;
    RL_DEVICE GroupFactors(const float* row_scales, const float* b_scales, int first_column, int /*lane*/) {
#pragma unroll
      for (int i = 0; i < 2 * kGroupsPerPass; ++i)
        factors[i % 2][i / 2] = row_scales[i % 2 * 8] * b_scales[first_column / Traits::kScaleGroup + i / 2];
    }
    RL_DEVICE float operator[](int i) const { return factors[i / 2 % 2][2 * i / Traits::kScaleGroup]; }
  };

  struct ColumnFactors {
    float by_row[2];
    const float2* pairs;

    ColumnFactors() = default;
    RL_DEVICE ColumnFactors(const float* row_scales, const float* b_scales, int first_column, int lane)
        : by_row{row_scales[0], row_scales[8]},
          pairs(reinterpret_cast<const float2*>(b_scales + first_column) + lane % 4) {}
    RL_DEVICE float operator[](int i) const {
      const float2 pair = pairs[i / 4 * 4];
      return by_row[i / 2 % 2] * (i % 2 == 0 ? pair.x : pair.y);
    }
  };

  template <class Factors, class DoChore>
  RL_DEVICE void run(const WorkItem& work, Sums& sums, int chores, DoChore& do_chore) {
    const int stages = work.k_end - work.k_begin;
    int chore = 0;
    const float* scales = nullptr;
    // For each stage in turn, while products are in flight.
    const auto find_scales = [&](int stage) {
      scales += params_.scale_layout.pitch;
      if (stage % kChunkStages == 0) {
        if (stage > 0) release_chunk();
        const int end = stage + kChunkStages < stages ? min(chore + 1, chores) : chores;
#pragma unroll 1
        for (; chore < end; ++chore) do_chore(chore);
        chunks_.wait_until_full();
        scales = reinterpret_cast<const float*>(chunks_.data());
      }
      return scales;
    };
    if constexpr (Traits::kOverlapsPromotion && std::is_same_v<Factors, GroupFactors>) {
      multiply_overlapped(sums, stages, find_scales);
    } else {
      multiply_in_turn<Factors>(sums, stages, find_scales);
    }
    release_chunk();
  }

  RL_DEVICE void release_chunk() {
    chunks_.empty(chunks_.stage()).arrive();
    chunks_.advance();
  }

  // While this consumer promotes, the tensor cores work for the other. That leaves no time to spare, so the
  // loop turns, and the scales are read, while a stage's first pass is in flight.
  template <class Factors, class FindScales>
  RL_DEVICE void multiply_in_turn(Sums& sums, int stages, FindScales& find_scales) {
    Partial partial = {};
    Stage stage;
    const auto start = [&] {
      stage = this->wait_for_stage();
      issue(stage, 0, partial);
    };
    const auto finish = [&](int index) {
      const float* scales = find_scales(index);
      Factors factors[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) factors[pass] = factors_of<Factors>(scales, pass);
      this->advance();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass > 0) issue(stage, pass, partial);
        ptx::wgmma_wait<0>();
        if (pass == kPasses - 1) this->release(stage.index);
        promote(sums, pass, partial, factors[pass]);
      }
    };
    start();
#pragma unroll 1
    for (int index = 0; index < stages - 1; ++index) {
      finish(index);
      start();
    }
    finish(stages - 1);
  }

  // With registers for two partial sums, one is promoted while the next is made.
  template <class FindScales>
  RL_DEVICE void multiply_overlapped(Sums& sums, int stages, FindScales& find_scales) {
    Partial partials[2] = {};
    // Otherwise ptxas makes the other zeros as copies of the first stage's, and waits for it to do so.
    ptx::pin_registers(sums[0]);
    for (Partial& partial : partials) ptx::pin_registers(partial);
    int in_flight[2];
    const auto start = [&](int slot) {
      const Stage stage = this->wait_for_stage();
      issue(stage, 0, partials[slot]);
      in_flight[slot] = stage.index;
      this->advance();
    };
    const auto finish = [&](int slot, int stage, bool last) {
      const auto factors = factors_of<GroupFactors>(find_scales(stage), 0);
      if (last) {
        ptx::wgmma_wait<0>();
      } else {
        ptx::wgmma_wait<1>();
      }
      this->release(in_flight[slot]);
      promote(sums, 0, partials[slot], factors);
    };
    start(0);
    int pair = 0;
#pragma unroll 1
    for (; 2 * pair + 2 < stages; ++pair) {
      start(1);
      finish(0, 2 * pair, false);
      start(0);
      finish(1, 2 * pair + 1, false);
    }
    if (2 * pair + 1 < stages) {
      start(1);
      finish(0, 2 * pair, false);
      finish(1, 2 * pair + 1, true);
    } else {
      finish(0, 2 * pair, true);
    }
  }

  RL_DEVICE static constexpr int first_column(int pass) { return pass % kPassesPerBlock * kPassColumns; }

  RL_DEVICE static void issue(const Stage& stage, int pass, Partial& partial) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kMmasPerStage; ++step) {
      const int along_k = step * kStageDepthBytes / kMmasPerStage;
      ptx::Wgmma<Traits::kDtype, kPassColumns>::template issue<false, false>(
          partial,
          ptx::swizzled_descriptor(ptx::advanced(stage.a, pass / kPassesPerBlock * kSlabBytes + along_k)),
          ptx::swizzled_descriptor(ptx::advanced(stage.b, first_column(pass) * kStageDepthBytes + along_k)),
          step > 0);
    }
    ptx::wgmma_commit();
  }

  template <class Factors>
  RL_DEVICE Factors factors_of(const float* scales, int pass) const {
    return {scales + warp_.row + pass / kPassesPerBlock * kMmaRows + warp_.lane / 4, scales + Traits::kRows,
            first_column(pass), warp_.lane};
  }

  template <class Factors>
  RL_DEVICE static void promote(Sums& sums, int pass, Partial& partial, const Factors& factors) {
    ptx::pin_registers(partial);
#pragma unroll
    for (int i = 0; i < kPassColumns / 2; ++i) {
      float& sum = sums[pass / kPassesPerBlock][first_column(pass) / 2 + i];
      sum = ptx::opaque_copy(fmaf(partial[i], factors[i], sum));
    }
  }

  const ScaledGemmParams& params_;
  const ConsumerWarp& warp_;
  Ring chunks_;
};

}  // namespace ridgeline::gpu
