// The mainloop with A and B swapped: B goes through registers, where it is upcast or transposed, and A's few
// rows are wgmma's N. The accumulators of each scale block are promoted to fp32, so any scale is right.
#pragma once

#include "backend/cuda/sm90/gemm/scale_table.cuh"
#include "backend/cuda/sm90/gemm/stage_reader.cuh"
#include "backend/cuda/sm90/gemm/weight_reader.cuh"

namespace ridgeline::gpu {

// Consumers that share rows of B take the stages round robin. The pipeline's length is a multiple of their
// number, so each keeps to stages of its own and cannot mistake another lap's parity.
template <class Traits>
class SwappedMainloop : public StageReader<Traits> {
 public:
  using Accumulators = typename Traits::Accumulators;

  RL_DEVICE SwappedMainloop(const SwappedGemmParams& params, const ConsumerWarp& warp,
                            ClusterPosition position, Pipeline pipeline)
      : StageReader<Traits>(params, warp, position, pipeline),
        params_(params),
        lane_(warp.lane),
        strip_(warp.index, params.epilogue),
        weights_(strip_, warp.lane, {pipeline.first_stage() + params.layout.pair_table, warp}),
        a_scales_(reinterpret_cast<const float*>(pipeline.first_stage() + params.layout.scales)),
        b_scale_memory_(reinterpret_cast<float*>(pipeline.first_stage() + params.layout.scale_tables) +
                        warp.index * params.words.per_warp) {}

  // Every lane reads a stage with plain loads.
  RL_DEVICE static int releases_per_stage(ClusterShape /*cluster*/) { return Traits::kStrips * kWarpSize; }

  // The hooks are those of Mainloop::multiply.
  template <class DeferredStore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Accumulators& acc, int deferred_stores,
                          DeferredStore&& run_deferred_store, DuringLast&& during_last_stage) {
    int k = work.k_begin + ((strip_.way - this->stage_index()) & (Traits::kWays - 1));
    BScales b_scales(params_, work, strip_, lane_, k, b_scale_memory_);
    this->skip(min(k, work.k_end) - work.k_begin);
#pragma unroll
    for (float& sum : acc) sum = 0.0F;

    if (!params_.loads[1].pdl_safe) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < BScales::kAhead; ++i) b_scales.request(k + i * Traits::kWays);
    for (int deferred_store = 0; deferred_store < deferred_stores; ++deferred_store)
      run_deferred_store(deferred_store);
#pragma unroll 1
    for (; k < work.k_end; k += Traits::kWays) {
      b_scales.fill(k);
      b_scales.request(k + BScales::kAhead * Traits::kWays);
      const auto origins = weights_.origins(ptx::shared_address(this->stage_data()) + params_.layout.a_bytes);
      const Stage stage = this->wait_for_stage();
      if (kSkipsEnd && k == params_.short_stage) [[unlikely]] {
        multiply_short_stage(stage, origins, b_scales, acc);
      } else {
        multiply_stage(stage, origins, b_scales, acc);
      }
      this->release_by_lane(stage.index);
      this->skip(min(Traits::kWays, work.k_end - k));
      __syncwarp();
    }
    during_last_stage();
    b_scales.finish();
  }

 private:
  using Weights = WeightReader<Traits>;
  using BScales = ScaleTable<Traits>;
  using Origins = typename Weights::Origins;

  // One batch of weights is upcast while the one before it is multiplied.
  static constexpr int kBatchK =
      !Traits::kFp4 ? Traits::kStageK : (Traits::kRows <= 16 ? 2 * Traits::kScaleBlockK : kUpcastK);
  static constexpr int kBatches = Traits::kStageK / kBatchK;
  static constexpr bool kSkipsEnd = Traits::kHasPairTable;
  static constexpr int kScalesPerBatch = kBatchK / Traits::kScaleBlockK;
  static constexpr int kMmaK = kUpcastK / Weights::kSteps;
  // An FP8 wgmma spans two of NVFP4's scale blocks, so it is issued for each with the other's weights zero.
  static constexpr int kIssuesPerMma = ceil_div(kMmaK, Traits::kScaleBlockK);
  static constexpr int kIssueK = kMmaK / kIssuesPerMma;
  using Batch = uint32_t[kBatchK / kIssueK][4];

  RL_DEVICE void multiply_stage(const Stage& stage, const Origins& b, const BScales& b_scales,
                                Accumulators& acc) const {
    const auto* a_pairs = reinterpret_cast<const float2*>(a_scales_ + stage.index * Traits::kAScales);
    Batch batches[2];
    Accumulators partials[kScalesPerBatch] = {};
    Accumulators under_a_scale;
    upcast(b, 0, batches[0]);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      issue(stage, batch, batches[batch % 2], partials);
      if (batch + 1 < kBatches) upcast(b, batch + 1, batches[(batch + 1) % 2]);
      finish_batch(batch, partials, a_pairs, b_scales, under_a_scale, acc);
    }
  }

  // Multiplies the last stage, if K ends in its first half.
  RL_DEVICE void multiply_short_stage(const Stage& stage, const Origins& b, const BScales& b_scales,
                                      Accumulators& acc) const {
    Batch fragments;
    Accumulators partials[kScalesPerBatch] = {};
    Accumulators unused;
#pragma unroll 1
    for (int batch = 0; batch * kBatchK < params_.short_stage_k; ++batch) {
      upcast(b, batch, fragments);
      issue(stage, batch, fragments, partials);
      finish_batch(batch, partials, nullptr, b_scales, unused, acc);
    }
  }

  RL_DEVICE void finish_batch(int batch, Accumulators (&partials)[kScalesPerBatch], const float2* a_pairs,
                              const BScales& b_scales, Accumulators& under_a_scale, Accumulators& acc) const {
    float2 b_pairs[kScalesPerBatch];
#pragma unroll
    for (int i = 0; i < kScalesPerBatch; ++i) b_pairs[i] = b_scales.pair(batch * kScalesPerBatch + i);
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kScalesPerBatch; ++i) {
      ptx::pin_registers(partials[i]);
      promote(batch * kScalesPerBatch + i, partials[i], a_pairs, b_pairs[i], under_a_scale, acc);
    }
  }

  RL_DEVICE void upcast(const Origins& b, int batch, Batch& fragments) const {
#pragma unroll
    for (int block = 0; block < kBatchK / kUpcastK; ++block) {
      typename Weights::Block converted;
      weights_.read(b, batch * kBatchK / kUpcastK + block, converted);
#pragma unroll
      for (int i = 0; i < kUpcastK / kIssueK; ++i) {
        auto& fragment = fragments[block * kUpcastK / kIssueK + i];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          fragment[j] = kIssuesPerMma == 1 || j / 2 == i ? converted[i / kIssuesPerMma][j] : 0;
        ptx::pin_registers(fragment);
      }
    }
  }

  RL_DEVICE static void issue(const Stage& stage, int batch, const Batch& fragments,
                              Accumulators (&partials)[kScalesPerBatch]) {
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBatchK; k += kIssueK) {
      const int bytes = (batch * kBatchK + k / kMmaK * kMmaK) * size_of(Traits::kDtype);
      const int offset = bytes / kStageKBytes * Traits::kRows * kStageKBytes + bytes % kStageKBytes;
      ptx::RegisterWgmma<Traits::kDtype, Traits::kRows>::issue(
          partials[k / Traits::kScaleBlockK], fragments[k / kIssueK],
          ptx::swizzled_descriptor(ptx::advanced(stage.a, offset)), k % Traits::kScaleBlockK != 0);
    }
    ptx::wgmma_commit();
  }

  RL_DEVICE void promote(int scale_block, const Accumulators& partial, const float2* a_pairs, float2 b_pair,
                         Accumulators& under_a_scale, Accumulators& acc) const {
    constexpr int kBlocksPerAScale = kFp8StageK / Traits::kScaleBlockK;
#pragma unroll
    for (int i = 0; i < Traits::kRows / 2; ++i) {
      const float b_scale = i / 2 % 2 == 0 ? b_pair.x : b_pair.y;
      const auto a_scale = [&] {
        const float2 pair =
            a_pairs[scale_block / kBlocksPerAScale * Traits::kRows / 2 + i / 4 * 4 + lane_ % 4];
        return i % 2 == 0 ? pair.x : pair.y;
      };
      if constexpr (!Traits::kScalesA) {
        acc[i] = fmaf(partial[i], b_scale, acc[i]);
      } else if constexpr (kBlocksPerAScale == 1) {
        // The arithmetic is that of a scaled tile, so that the bits are the same.
        acc[i] = fmaf(partial[i], a_scale() * b_scale, acc[i]);
      } else {
        float& part = under_a_scale[i];
        part = scale_block % kBlocksPerAScale == 0 ? partial[i] * b_scale : fmaf(partial[i], b_scale, part);
        if ((scale_block + 1) % kBlocksPerAScale == 0) acc[i] = fmaf(part, a_scale(), acc[i]);
      }
    }
    // Pinning makes the promotion happen here, and not after the next batch has begun to overwrite the
    // partial accumulators.
    ptx::pin_registers(Traits::kScalesA && (scale_block + 1) % kBlocksPerAScale != 0 ? under_a_scale : acc);
  }

  const SwappedGemmParams& params_;
  const unsigned lane_;
  const Strip<Traits> strip_;
  const Weights weights_;
  const float* a_scales_;
  float* b_scale_memory_;
};

}  // namespace ridgeline::gpu
