// The mainloop of a mixed tile for an FP8 A. 4-bit weights are exact in E4M3, so each stage is multiplied
// without its scales and then promoted, as in ScaledMainloop. The tallest tile upcasts a stage's weights
// once, and multiplies them in two passes.
//
// MXFP4 has four scales in a stage. The largest is the stage's, and the other blocks' values are shifted down
// to make up for it. If this would take one out of E4M3's range, its row is multiplied block by block
// instead.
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
      : MixedStageReader<Traits>(params, warp, position, pipeline, first_byte(warp.lane)),
        params_(params),
        a_scales_(reinterpret_cast<const float2*>(pipeline.first_stage() + params.layout.scales)) {}

  // Every lane reads A's scales from a stage, and so releases it for itself.
  RL_DEVICE static int releases_per_stage(ClusterShape /*cluster*/) {
    return Traits::kWarpsPerTile * kWarpSize;
  }

  // The hooks are those of Mainloop::multiply.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
#pragma unroll
    for (float& sum : acc) sum = 0.0F;
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k, this->advance()) {
      const Weights weights = this->weights(k);
      const Stage stage = this->wait_for_stage();
      multiply_stage(stage, weights, acc);
      if (k + 1 == work.k_end && params_.a_scales_at_end) {
#pragma unroll
        for (int i = 0; i < Traits::kRows / 2; ++i) acc[i] *= a_scale(stage, i);
      }
      this->release_by_lane(stage.index);
      __syncwarp();
    }
    // There are no registers to hold a bias during the loop.
    for (int deferred_store = 0; deferred_store < deferred_stores; ++deferred_store)
      run_deferred_store(deferred_store);
    during_last_stage();
  }

 private:
  using Weights = typename MixedStageReader<Traits>::Weights;
  using Fragment = uint32_t[4];  // Registers h and 2 + h are the thread's row h.
  static constexpr int kPassRows = smaller(Traits::kRows, 128);
  static constexpr int kPasses = Traits::kRows / kPassRows;
  using Partial = float[kPassRows / 2];
  static constexpr int kFirstVoteBarrier = 1;  // Barrier 0 is __syncthreads.
  static constexpr float kUnshift = 1.0F / (1 << NibbleTable::kShiftedExponent);
  static_assert(Traits::kWays == 1 && Traits::kStageK == kMmasPerStage * kUpcastK);

  // With MXFP4 the tallest tile would spill if ptxas kept this value for the epilogue, which has the same.
  RL_DEVICE static int first_byte(int lane) {
    return static_cast<int>((Traits::kFp4 ? ptx::keep(lane) : lane) % 4 * 2);
  }

  RL_DEVICE void load_codes(const Weights& weights, int block, Fragment& codes) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes[i] = ptx::load_16_bits(this->code_address(weights, i % 2, block) + i / 2 * 8);
  }

  RL_DEVICE static void look_up(const NibbleTable& table, int h, Fragment& fragment) {
#pragma unroll
    for (int i = h; i < 4; i += 2) fragment[i] = table(fragment[i]);
  }

  RL_DEVICE static uint32_t byte_of(uint32_t word, int index) {
    return ptx::permute(word, 0, 0x4440 + index);
  }

  // Row h's UE8M0 scales, with one byte for each block.
  RL_DEVICE uint32_t read_exponents(const Weights& weights, int h) const {
    const uint32_t address = this->scale_address(weights, h, 0);
    const uint32_t spread = params_.group_shift == 0 ? 0x3210 : (params_.group_shift == 1 ? 0x1100 : 0);
    return ptx::permute(ptx::load_word(address & ~3U), 0, spread + weights.scales % 4 * 0x1111);
  }

  struct Shifts {
    uint32_t largest;
    uint32_t bytes;  // How far below the largest each block's exponent is.
    bool fit;

    RL_DEVICE explicit Shifts(uint32_t exponents) {
      constexpr uint32_t kOnes = 0x01010101;
      const uint32_t ahead = max(max(exponents, exponents << 8), max(exponents << 16, exponents << 24));
      largest = ahead >> 24;
      bytes = largest * kOnes - exponents;
      fit = (((bytes + (0x7f - NibbleTable::kMostShift) * kOnes) | bytes) & 0x80 * kOnes) == 0;
    }
  };

  // The table gives negated values. A branch on the scale's type would keep other loads from overlapping
  // these.
  RL_DEVICE float integer_factor(const Weights& weights, int h) const {
    const uint32_t address = this->scale_address(weights, h, 0);
    const bool is_wide = params_.scale_dtype == Dtype::kFloat32;
    const uint32_t bits =
        ptx::permute(ptx::load_word(address & ~3U), 0, is_wide ? 0x3210 : 0x1044 + address % 4 * 0x1100);
    return -(params_.scale_dtype == Dtype::kFloat16 ? upcast_float16(bits >> 16) : same_bits<float>(bits));
  }

  RL_DEVICE static void issue(const Stage& stage, int pass, int block, const Fragment& fragment,
                              bool accumulate, Partial& partial) {
    const uint32_t rows = ptx::advanced(stage.a, pass * kPassRows * kStageKBytes + block * kUpcastK);
    ptx::RegisterWgmma<Traits::kDtype, kPassRows>::issue(partial, fragment, ptx::swizzled_descriptor(rows),
                                                         accumulate);
  }

  RL_DEVICE void multiply_stage(const Stage& stage, const Weights& weights, Accumulators& acc) const {
    Fragment fragments[kMmasPerStage];
    float factors[2];
    uint32_t shifts[2] = {};
    bool has_misfit = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (Traits::kFp4) {
        const Shifts row(read_exponents(weights, h));
        factors[h] = row.fit ? upcast_e8m0(row.largest) * kUnshift : 0.0F;
        shifts[h] = row.fit ? row.bytes : 0;
        has_misfit |= !row.fit;
      } else {
        factors[h] = integer_factor(weights, h);
      }
    }
#pragma unroll
    for (int block = 0; block < kMmasPerStage; ++block) load_codes(weights, block, fragments[block]);
#pragma unroll
    for (int block = 0; block < kMmasPerStage; ++block) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        look_up(Traits::kFp4 ? NibbleTable::of_shifted_fp4(byte_of(shifts[h], block)) : integers_, h,
                fragments[block]);
    }
#pragma unroll
    for (Fragment& fragment : fragments) ptx::pin_registers(fragment);

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Partial partial;
      ptx::discard_registers(partial);
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < kMmasPerStage; ++block)
        issue(stage, pass, block, fragments[block], block > 0, partial);
      ptx::wgmma_commit();
      if (Traits::kFp4 && pass == 0)
        has_misfit = ptx::named_barrier_any(
            kFirstVoteBarrier + static_cast<int>(threadIdx.x / kWarpgroupSize), kWarpgroupSize, has_misfit);
      promote(stage, pass, factors, partial, acc);
    }
    if (Traits::kFp4 && ptx::any_lane(has_misfit)) [[unlikely]]
      multiply_misfits(stage, weights, acc);
  }

  RL_DEVICE void multiply_misfits(const Stage& stage, const Weights& weights, Accumulators& acc) const {
#pragma unroll 1
    for (int block = 0; block < kMmasPerStage; ++block) {
      Fragment fragment;
      float factors[2];
      load_codes(weights, block, fragment);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const uint32_t exponents = read_exponents(weights, h);
        factors[h] = Shifts(exponents).fit ? 0.0F : upcast_e8m0(byte_of(exponents, block)) * kUnshift;
        look_up(NibbleTable::of_shifted_fp4(0), h, fragment);
      }
      ptx::pin_registers(fragment);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        Partial partial;
        ptx::discard_registers(partial);
        ptx::wgmma_fence();
        issue(stage, pass, block, fragment, false, partial);
        ptx::wgmma_commit();
        promote(stage, pass, factors, partial, acc);
      }
    }
  }

  // The scale of the row of A that accumulator i belongs to.
  RL_DEVICE float a_scale(const Stage& stage, int i) const {
    const float2 pair = a_scales_[stage.index * Traits::kRows / 2 + i / 4 * 4 + this->place_in_row()];
    return i % 2 == 0 ? pair.x : pair.y;
  }

  // Waits for the partial sums, and adds them to the pass's accumulators.
  RL_DEVICE void promote(const Stage& stage, int pass, const float (&factors)[2], Partial& partial,
                         Accumulators& acc) const {
    constexpr int kCount = kPassRows / 2;
    ptx::wgmma_wait<0>();
    ptx::pin_registers(partial);
    if (!params_.a_scales_at_end) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) partial[i] *= a_scale(stage, pass * kCount + i);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      acc[pass * kCount + i] = fmaf(partial[i], factors[i / 2 % 2], acc[pass * kCount + i]);
    ptx::pin_registers(acc);
  }

  const MixedGemmParams& params_;
  const float2* a_scales_;
  const NibbleTable integers_ = NibbleTable::of_negated_int4();
};

}  // namespace ridgeline::gpu
