// The mainloop for block-scaled operands. Each stage is accumulated from zero and then promoted: multiplied
// by its scales and added to the fp32 accumulators. That also bounds the error of FP8 tensor cores, which
// keep about 14 bits.
#pragma once

#include <type_traits>

#include "backend/cuda/sm90/gemm/end_scales.cuh"
#include "backend/cuda/sm90/gemm/scale_loader.cuh"
#include "backend/cuda/sm90/gemm/stage_reader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class ScaledMainloop : public StageReader<Traits> {
 public:
  using Accumulators = typename Traits::Accumulators;

  RL_DEVICE ScaledMainloop(const ScaledGemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                           Pipeline pipeline)
      : StageReader<Traits>(params, warp, position, pipeline),
        params_(params),
        warp_(warp),
        chunks_(scale_pipeline(params, pipeline.first_stage())) {}

  // The hooks are those of Mainloop::multiply.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
#pragma unroll
    for (auto& block : acc) {
#pragma unroll
      for (float& sum : block) sum = 0.0F;
    }
    const int stages = work.k_end - work.k_begin;
    if (!Traits::kShortOfRegisters && params_.scale_loads[1].entry_rows == 1) [[unlikely]] {
      multiply_then_promote<ColumnFactors>(acc, stages, deferred_stores, run_deferred_store);
    } else if constexpr (Traits::kOverlapsPromotion) {
      multiply_overlapped(acc, stages, deferred_stores, run_deferred_store);
    } else {
      multiply_then_promote<GroupFactors>(acc, stages, deferred_stores, run_deferred_store);
    }
    if (has_end_scales<Traits>(params_, 1)) [[unlikely]]
      take_chunk([&](const float* chunk) { apply_end_scales<Traits>(params_, warp_, chunk, acc); });
    during_last_stage();
    __syncwarp();
  }

  RL_DEVICE void sit_out(const WorkItem& work) {
#pragma unroll 1
    for (int stage = 0; stage < work.k_end - work.k_begin; ++stage) {
      if (stage % kChunkStages == 0) take_chunk([](const float* /*chunk*/) {});
      this->sit_out_stage();
    }
    if (has_end_scales<Traits>(params_, 1)) take_chunk([](const float* /*chunk*/) {});
  }

 private:
  // A stage is multiplied in passes, each of 64 rows by this many columns.
  static constexpr int kPassColumns = Traits::kPassColumns;
  static constexpr int kPassesPerBlock = Traits::kColumns / kPassColumns;
  static constexpr int kPasses = Traits::kRowBlocks * kPassesPerBlock;
  static constexpr int kGroupsPerPass = kPassColumns / Traits::kScaleGroup;
  using Partial = float[kPassColumns / 2];

  // The scales of one stage.
  struct Scales {
    const float* a;
    const float* b;
  };
  // From the scale of a thread's first row to that of its second.
  static constexpr int kNextRowScale = 8 * kChunkStages;

  // The factors of a pass's partial accumulators, where groups of columns share a scale.
  struct GroupFactors {
    float factors[2][kGroupsPerPass];

    GroupFactors() = default;
    RL_DEVICE GroupFactors(const float* row_scales, const float* b_scales, int first_column, int /*lane*/) {
#pragma unroll
      for (int i = 0; i < 2 * kGroupsPerPass; ++i)
        factors[i % 2][i / 2] =
            row_scales[i % 2 * kNextRowScale] * b_scales[first_column / Traits::kScaleGroup + i / 2];
    }
    RL_DEVICE float operator[](int i) const { return factors[i / 2 % 2][2 * i / Traits::kScaleGroup]; }
  };

  struct ColumnFactors {
    float by_row[2];
    const float2* pairs;

    ColumnFactors() = default;
    RL_DEVICE ColumnFactors(const float* row_scales, const float* b_scales, int first_column, int lane)
        : by_row{row_scales[0], row_scales[kNextRowScale]},
          pairs(reinterpret_cast<const float2*>(b_scales + first_column) + lane % 4) {}
    RL_DEVICE float operator[](int i) const {
      const float2 pair = pairs[i / 4 * 4];
      return by_row[i / 2 % 2] * (i % 2 == 0 ? pair.x : pair.y);
    }
  };

  template <class Use>
  RL_DEVICE void take_chunk(Use&& use) {
    chunks_.consumer_wait();
    use(reinterpret_cast<const float*>(chunks_.data()));
    chunks_.empty(chunks_.stage()).arrive();
    chunks_.advance();
  }

  // Calls whole_chunk(scales) for each chunk but the last, and then last_chunk(scales, its stages). Each
  // begins with wgmmas in flight, which hide the time taken here.
  template <class DeferredStore, class WholeChunk, class LastChunk>
  RL_DEVICE void for_each_chunk(int stages, int deferred_stores, DeferredStore& run_deferred_store,
                                WholeChunk&& whole_chunk, LastChunk&& last_chunk) {
    const auto scales_in = [](const float* chunk) {
      return Scales{chunk, chunk + kChunkStages * Traits::kRows};
    };
    int deferred_store = 0;
#pragma unroll 1
    for (; stages > kChunkStages; stages -= kChunkStages) {
      take_chunk([&](const float* chunk) { whole_chunk(scales_in(chunk)); });
      if (deferred_store < deferred_stores) [[unlikely]]
        run_deferred_store(deferred_store++);
    }
#pragma unroll 1
    for (; deferred_store < deferred_stores; ++deferred_store) run_deferred_store(deferred_store);
    take_chunk([&](const float* chunk) { last_chunk(scales_in(chunk), stages); });
  }

  // While this consumer promotes, the tensor cores work for the other. That leaves no time to spare, so the
  // loops branch back while a stage's first pass is in flight.
  template <class Factors, class DeferredStore>
  RL_DEVICE void multiply_then_promote(Accumulators& acc, int stages, int deferred_stores,
                                       DeferredStore& run_deferred_store) {
    // Three consumers have the time for a loop's branch, and no registers to unroll it.
    constexpr int kUnrolled =
        std::is_same_v<Factors, GroupFactors> && Traits::kConsumers < 3 ? kChunkStages : 1;
    Partial partial = {};
    Stage stage;
    const auto start = [&] {
      stage = this->wait_for_stage();
      issue(stage, 0, partial);
    };
    Factors factors[kPasses];
    const auto read = [&](Scales& scales) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) factors[pass] = factors_of<Factors>(scales, pass);
      scales = {scales.a + 1, scales.b + params_.scale_layout.b_pitch};
    };
    const auto finish = [&] {
      this->advance();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass > 0) issue(stage, pass, partial);
        ptx::wgmma_wait<0>();
        if (pass == kPasses - 1) this->release(stage.index);
        promote(acc, pass, partial, factors[pass]);
      }
    };
    // If the scales were read any later, the warp would wait for them between two wgmmas.
    const auto step = [&](Scales& scales) {
      finish();
      read(scales);
      start();
    };
    start();
    for_each_chunk(
        stages, deferred_stores, run_deferred_store,
        [&](Scales scales) {
          read(scales);
#pragma unroll kUnrolled
          for (int i = 1; i < kChunkStages; ++i) step(scales);
          finish();
          start();
        },
        [&](Scales scales, int left) {
          read(scales);
#pragma unroll 1
          for (; left > 1; --left) step(scales);
          finish();
        });
  }

  // With registers for two sets of partial accumulators, one is promoted while wgmma fills the other.
  template <class DeferredStore>
  RL_DEVICE void multiply_overlapped(Accumulators& acc, int stages, int deferred_stores,
                                     DeferredStore& run_deferred_store) {
    Partial partials[2] = {};
    // Otherwise ptxas makes the other zeros as copies of the first stage's, and waits for it to do so.
    ptx::pin_registers(acc[0]);
    for (Partial& partial : partials) ptx::pin_registers(partial);
    int in_flight[2];
    const auto start = [&](int slot) {
      const Stage stage = this->wait_for_stage();
      issue(stage, 0, partials[slot]);
      in_flight[slot] = stage.index;
      this->advance();
    };
    const auto finish = [&](int slot, Scales& scales, bool last) {
      const auto factors = factors_of<GroupFactors>(scales, 0);
      scales = {scales.a + 1, scales.b + params_.scale_layout.b_pitch};
      if (last) {
        ptx::wgmma_wait<0>();
      } else {
        start(1 - slot);
        ptx::wgmma_wait<1>();
      }
      this->release(in_flight[slot]);
      promote(acc, 0, partials[slot], factors);
    };
    start(0);
    for_each_chunk(
        stages, deferred_stores, run_deferred_store,
        [&](Scales scales) {
#pragma unroll
          for (int i = 0; i < kChunkStages; ++i) finish(i % 2, scales, false);
        },
        [&](Scales scales, int left) {
          static_assert(kChunkStages == 4);
          if (left > 2) {
            finish(0, scales, false);
            finish(1, scales, false);
          }
          if (left % 2 == 1) return finish(0, scales, true);
          finish(0, scales, false);
          finish(1, scales, true);
        });
  }

  RL_DEVICE static constexpr int first_column(int pass) { return pass % kPassesPerBlock * kPassColumns; }

  RL_DEVICE static void issue(const Stage& stage, int pass, Partial& partial) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kMmasPerStage; ++step) {
      const int along_k = step * kStageKBytes / kMmasPerStage;
      ptx::Wgmma<Traits::kDtype, kPassColumns>::template issue<false, false>(
          partial,
          ptx::swizzled_descriptor(ptx::advanced(stage.a, pass / kPassesPerBlock * kAtomBytes + along_k)),
          ptx::swizzled_descriptor(ptx::advanced(stage.b, first_column(pass) * kStageKBytes + along_k)),
          step > 0);
    }
    ptx::wgmma_commit();
  }

  template <class Factors>
  RL_DEVICE Factors factors_of(Scales scales, int pass) const {
    return {scales.a + (warp_.row + pass / kPassesPerBlock * kMmaRows + warp_.lane / 4) * kChunkStages,
            scales.b, first_column(pass), warp_.lane};
  }

  template <class Factors>
  RL_DEVICE static void promote(Accumulators& acc, int pass, Partial& partial, const Factors& factors) {
    ptx::pin_registers(partial);
#pragma unroll
    for (int i = 0; i < kPassColumns / 2; ++i) {
      float& sum = acc[pass / kPassesPerBlock][first_column(pass) / 2 + i];
      sum = ptx::opaque_copy(fmaf(partial[i], factors[i], sum));
    }
  }

  const ScaledGemmParams& params_;
  const ConsumerWarp& warp_;
  Pipeline chunks_;
};

}  // namespace ridgeline::gpu
