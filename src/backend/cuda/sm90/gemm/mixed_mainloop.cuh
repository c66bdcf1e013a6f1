// The mainloop of a mixed tile for a 16-bit A. Each weight is dequantised to A's type in registers, where it
// is wgmma's first operand. One block of weights is dequantised while the one before it is multiplied.
#pragma once

#include "backend/cuda/common/quantize/integer_pairs.cuh"
#include "backend/cuda/sm90/gemm/mixed_stage.cuh"
#include "backend/cuda/sm90/gemm/nibble_table.cuh"

namespace ridgeline::gpu {

// Consumers that share rows of B take the stages round robin, as in SwappedMainloop.
template <class Traits>
class MixedMainloop : public MixedStageReader<Traits> {
 public:
  using Accumulators = typename Traits::Accumulators;

  RL_DEVICE MixedMainloop(const MixedGemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                          Pipeline pipeline)
      : MixedStageReader<Traits>(params, warp, position, pipeline, kBits == 8 ? warp.lane % 4 * 2 : 0),
        params_(params),
        picks_(ptx::keep(own_bytes_selector(warp.lane % 4))) {}

  // The hooks are those of Mainloop::multiply.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
    int k = work.k_begin + ((this->strip().way - this->stage_index()) & (Traits::kWays - 1));
    this->skip(min(k, work.k_end) - work.k_begin);
#pragma unroll
    for (float& sum : acc) sum = 0.0F;
    ptx::pin_registers(acc);
    for (int deferred_store = 0; deferred_store < deferred_stores; ++deferred_store)
      run_deferred_store(deferred_store);

    const uint32_t usual_addend = Integers::addend_for(Integers::kUsualZero);
    Group group{.addends = {usual_addend, usual_addend}};
    Block blocks[2];
    int in_flight = -1;
#pragma unroll 1
    for (; k < work.k_end; k += Traits::kWays) {
      const Weights weights = this->weights(k);
      const Stage stage = this->wait_for_stage();
#pragma unroll
      for (int block = 0; block < this->kBlocks; ++block) {
        // Without a branch between them, ptxas would mix the blocks, and then serialise their wgmmas.
        if (block % 4 == 0 || params_.group_shift < 2) read_group(weights, block, group);
        dequantize(weights, block, group, blocks[block % 2]);
        issue(stage, block, blocks[block % 2], acc);
        ptx::wgmma_wait<1>();
        if (kOverlapsStages && block == 0 && in_flight >= 0) this->release_weights(in_flight);
      }
      if constexpr (kOverlapsStages) {
        in_flight = stage.index;
        this->advance();
      } else {
        ptx::wgmma_wait<0>();
        this->release_weights(stage.index);
        this->skip(min(Traits::kWays, work.k_end - k));
      }
    }
    during_last_stage();
    ptx::wgmma_wait<0>();
    ptx::pin_registers(acc);
    if constexpr (kOverlapsStages) this->release_weights(in_flight);
    __syncwarp();
  }

 private:
  static constexpr int kBits = weight_bits(Traits::kForm);
  // Whether a consumer holds a stage until it has begun the next. One that shares the pipeline may have only
  // one.
  static constexpr bool kOverlapsStages = Traits::kWays == 1;
  using Integers = IntegerPairs<Traits::kDtype, kBits>;
  using Weights = typename MixedStageReader<Traits>::Weights;
  // The operands of two wgmmas. In each, registers h and 2 + h are the thread's row h.
  using Block = uint32_t[2][4];

  // Each is a pair of equal values.
  struct Group {
    uint32_t scales[2];
    uint32_t addends[2];
  };

  RL_DEVICE void read_group(const Weights& weights, int block, Group& group) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t address = this->scale_address(weights, h, block);
      if constexpr (Traits::kFp4) {
        // The least UE8M0 is a subnormal. The largest becomes infinity, and zero times that is its NaN.
        const uint32_t scale =
            max(ptx::load_byte(address) * (0x80 * ptx::kBothHalves), 0x40 * ptx::kBothHalves);
        group.scales[h] = ptx::multiply_add_pairs<Traits::kDtype>(scale, 0, scale);
      } else {
        group.scales[h] = ptx::load_16_bits(address) * ptx::kBothHalves;
      }
    }
    if (!Traits::kFp4 && params_.weight_scales.zero_half > 0) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        group.addends[h] = Integers::addend_for(ptx::load_byte(this->zero_address(weights, h, block)));
    }
  }

  RL_DEVICE void upcast_row(const Weights& weights, int block, int h, uint32_t addend,
                            Block& fragments) const {
    if constexpr (kBits == 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes =
            ptx::load_16_bits(this->code_address(weights, h, 2 * block + i / 2) + i % 2 * 8);
        fragments[i / 2][i % 2 * 2 + h] = Integers::upcast(codes, addend);
      }
    } else if constexpr (Traits::kFp4) {
      upcast_fp4<Traits::kDtype>(table_, ptx::load_16_bytes(this->code_address(weights, h, block)), picks_, h,
                                 fragments);
    } else {
      const uint4 codes = ptx::load_16_bytes(this->code_address(weights, h, block));
      const uint32_t own[] = {ptx::permute(codes.x, codes.y, picks_), ptx::permute(codes.z, codes.w, picks_)};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t spread = ptx::half_byte_products(Integers::kNibbleSpread << i % 2 * 16, own[i / 2]);
        fragments[i / 2][i % 2 * 2 + h] = Integers::upcast(spread, addend);
      }
    }
  }

  RL_DEVICE void dequantize(const Weights& weights, int block, const Group& group, Block& fragments) const {
    constexpr uint32_t kNegativeZeros = 0x8000 * ptx::kBothHalves;
#pragma unroll
    for (int h = 0; h < 2; ++h) upcast_row(weights, block, h, group.addends[h], fragments);
#pragma unroll
    for (auto& fragment : fragments) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragment[i] =
            ptx::multiply_add_pairs<Traits::kDtype>(fragment[i], group.scales[i % 2], kNegativeZeros);
      ptx::pin_registers(fragment);
    }
  }

  RL_DEVICE static void issue(const Stage& stage, int block, const Block& fragments, Accumulators& acc) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int bytes = (2 * block + step) * kStageKBytes / kMmasPerStage;
      const int offset = bytes / kStageKBytes * Traits::kRows * kStageKBytes + bytes % kStageKBytes;
      ptx::RegisterWgmma<Traits::kDtype, Traits::kRows>::issue(
          acc, fragments[step], ptx::swizzled_descriptor(ptx::advanced(stage.a, offset)), true);
    }
    ptx::wgmma_commit();
  }

  const MixedGemmParams& params_;
  const uint32_t picks_;
  const NibbleTable table_ = NibbleTable::of_fp4<Traits::kDtype>();
};

}  // namespace ridgeline::gpu
