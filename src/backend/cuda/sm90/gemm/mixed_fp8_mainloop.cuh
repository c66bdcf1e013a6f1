// The mainloop of a mixed tile for an FP8 A. 4-bit weights are exact in E4M3, so each stage is multiplied
// without its scales and then promoted, as in ScaledMainloop. The next stage's weights are upcast meanwhile.
//
// MXFP4 has four scales in a stage. The largest is the stage's, and the other blocks' values are shifted down
// to make up for it. A block that this would take out of E4M3's range is left out, and multiplied on its own.
#pragma once

#include "backend/cuda/sm90/gemm/mixed_stage.cuh"
#include "backend/cuda/sm90/gemm/nibble_table.cuh"

namespace ridgeline::gpu {

template <class Traits>
class MixedFp8Mainloop : public MixedStageReader<Traits> {
 public:
  using Accumulators = typename Traits::Accumulators;

  RL_DEVICE MixedFp8Mainloop(const MixedGemmParams& params, const ConsumerWarp& warp,
                             ClusterPosition position, Pipeline pipeline)
      : MixedStageReader<Traits>(params, warp, position, pipeline, warp.lane % 4 * 2),
        params_(params),
        consumer_(warp.index * kWarpSize / kWarpgroupSize),
        a_scales_(reinterpret_cast<const float2*>(pipeline.first_stage() + params.layout.scales) +
                  warp.lane % 4) {}

  // The hooks are those of Mainloop::multiply.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
#pragma unroll
    for (float& sum : acc) sum = 0.0F;
    for (int deferred_store = 0; deferred_store < deferred_stores; ++deferred_store)
      run_deferred_store(deferred_store);
    Accumulators partial = {};
    Upcast stages[2];
    upcast_next(stages[0]);
#pragma unroll 1
    for (int left = work.k_end - work.k_begin; left > 0; left -= 2) {
      multiply_stage(stages[0], stages[1], left == 1, partial, acc);
      if (left > 1) multiply_stage(stages[1], stages[0], left == 2, partial, acc);
    }
    during_last_stage();
    __syncwarp();
  }

 private:
  using Weights = typename MixedStageReader<Traits>::Weights;
  using Fragment = uint32_t[4];                // Registers h and 2 + h are the thread's row h.
  static constexpr int kFirstVoteBarrier = 1;  // Barrier 0 is __syncthreads.
  static constexpr float kUnshift = 1.0F / (1 << NibbleTable::kShiftedExponent);
  static_assert(Traits::kWays == 1 && Traits::kStageK == kMmasPerStage * kUpcastK);

  struct Upcast {
    Stage stage;
    Weights weights;
    Fragment fragments[kMmasPerStage];
    float factors[2];
    bool leaves_blocks_out;
  };

  RL_DEVICE void look_up(const NibbleTable& table, const Weights& weights, int block, int h, bool wanted,
                         Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      fragment[2 * i + h] =
          table(wanted ? ptx::load_16_bits(this->code_address(weights, h, block) + 8 * i) : 0);
  }

  // Reads row h's UE8M0 scales, and returns the largest.
  RL_DEVICE uint32_t read_exponents(const Weights& weights, int h,
                                    uint32_t (&exponents)[kMmasPerStage]) const {
#pragma unroll
    for (int block = 0; block < kMmasPerStage; ++block)
      exponents[block] = ptx::load_byte(this->scale_address(weights, h, block));
    return max(max(exponents[0], exponents[1]), max(exponents[2], exponents[3]));
  }

  RL_DEVICE void upcast_next(Upcast& next) {
    next.weights = this->weights();
    next.stage = this->wait_for_stage();
    next.leaves_blocks_out = false;
    this->advance();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (Traits::kFp4) {
        uint32_t exponents[kMmasPerStage];
        const uint32_t largest = read_exponents(next.weights, h, exponents);
        next.factors[h] = upcast_e8m0(largest) * kUnshift;
#pragma unroll
        for (int block = 0; block < kMmasPerStage; ++block) {
          const uint32_t shift = largest - exponents[block];
          const bool fits = shift <= NibbleTable::kMostShift;
          next.leaves_blocks_out |= !fits;
          look_up(NibbleTable::of_shifted_fp4(shift), next.weights, block, h, fits, next.fragments[block]);
        }
      } else {
        const uint32_t address = this->scale_address(next.weights, h, 0);
        const Dtype dtype = params_.scale_dtype;
        next.factors[h] =
            -upcast(dtype == Dtype::kFloat32 ? ptx::load_word(address) : ptx::load_16_bits(address), dtype);
#pragma unroll
        for (int block = 0; block < kMmasPerStage; ++block)
          look_up(integers_, next.weights, block, h, true, next.fragments[block]);
      }
    }
#pragma unroll
    for (Fragment& fragment : next.fragments) ptx::pin_registers(fragment);
  }

  RL_DEVICE static void issue(const Stage& stage, int block, const Fragment& fragment, bool accumulate,
                              Accumulators& partial) {
    ptx::RegisterWgmma<Traits::kDtype, Traits::kRows>::issue(
        partial, fragment, ptx::swizzled_descriptor(ptx::advanced(stage.a, block * kUpcastK)), accumulate);
  }

  RL_DEVICE void multiply_stage(Upcast& current, Upcast& next, bool last, Accumulators& partial,
                                Accumulators& acc) {
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < kMmasPerStage; ++block)
      issue(current.stage, block, current.fragments[block], block > 0, partial);
    ptx::wgmma_commit();
    const bool has_more = Traits::kFp4 && ptx::named_barrier_any(kFirstVoteBarrier + consumer_,
                                                                 kWarpgroupSize, current.leaves_blocks_out);
    if (!last) upcast_next(next);
    ptx::wgmma_wait<0>();
    promote(current.stage, current.factors, partial, acc);
    if (Traits::kFp4 && ptx::any_lane(has_more)) [[unlikely]]
      multiply_blocks_left_out(current, partial, acc);
    if (last && params_.a_scales_at_end) {
#pragma unroll
      for (int i = 0; i < Traits::kRows / 2; ++i) acc[i] *= a_scale(current.stage, i);
    }
    this->release_weights(current.stage.index);
  }

  RL_DEVICE void multiply_blocks_left_out(Upcast& current, Accumulators& partial, Accumulators& acc) const {
#pragma unroll 1
    for (int block = 0; block < kMmasPerStage; ++block) {
      float factors[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        uint32_t exponents[kMmasPerStage];
        const uint32_t own = ptx::load_byte(this->scale_address(current.weights, h, block));
        const bool is_left_out =
            read_exponents(current.weights, h, exponents) - own > NibbleTable::kMostShift;
        factors[h] = is_left_out ? upcast_e8m0(own) * kUnshift : 0.0F;
        look_up(NibbleTable::of_shifted_fp4(0), current.weights, block, h, is_left_out, current.fragments[0]);
      }
      ptx::pin_registers(current.fragments[0]);
      ptx::wgmma_fence();
      issue(current.stage, block, current.fragments[0], false, partial);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      promote(current.stage, factors, partial, acc);
    }
  }

  // The scale of the row of A that accumulator i belongs to.
  RL_DEVICE float a_scale(const Stage& stage, int i) const {
    const float2 pair = a_scales_[stage.index * Traits::kRows / 2 + i / 4 * 4];
    return i % 2 == 0 ? pair.x : pair.y;
  }

  RL_DEVICE void promote(const Stage& stage, const float (&factors)[2], Accumulators& partial,
                         Accumulators& acc) const {
    ptx::pin_registers(partial);
    if (params_.a_scales_at_end) {
#pragma unroll
      for (int i = 0; i < Traits::kRows / 2; ++i) acc[i] = fmaf(partial[i], factors[i / 2 % 2], acc[i]);
    } else {
#pragma unroll
      for (int i = 0; i < Traits::kRows / 2; ++i)
        acc[i] = fmaf(partial[i], a_scale(stage, i) * factors[i / 2 % 2], acc[i]);
    }
    ptx::pin_registers(acc);
  }

  const MixedGemmParams& params_;
  const int consumer_;
  const float2* a_scales_;
  const NibbleTable integers_ = NibbleTable::of_negated_int4();
};

}  // namespace ridgeline::gpu
