// A consumer's products with the operands swapped: B goes through registers, where it is widened or
// transposed, and A's few rows are wgmma's columns. The sums of each run of values that share a scale are
// promoted to fp32, so any scale is right.
#pragma once

#include "cuda/gemm/scale_table.cuh"
#include "cuda/gemm/stage_reader.cuh"
#include "cuda/gemm/weight_reader.cuh"

namespace ridgeline::gpu {

// Consumers that share rows of B take stages in turn. The ring's length is a multiple of their number, so
// each keeps to stages of its own and cannot mistake another lap's parity.
template <class Traits>
class SwappedMainloop : public StageReader<Traits> {
 public:
  using Sums = typename Traits::Sums;

  RL_DEVICE SwappedMainloop(const SwappedGemmParams& params, const ConsumerWarp& warp,
                            ClusterPosition position, Ring ring)
      : StageReader<Traits>(params, warp, position, ring),
        params_(params),
        lane_(warp.lane),
        strip_(warp.index, params.epilogue),
        weights_(strip_, warp.lane),
        consumer_(warp.index / kWarpsPerConsumer) {
    auto* tables = reinterpret_cast<float*>(ring.first_stage() + params.layout.scales);
    b_table_ = tables + warp.index * BScales::kFloats;
    a_tables_ = tables + Traits::kConsumerWarps * BScales::kFloats + 2 * consumer_ * AScales::kFloats;
  }

  // The hooks are those of Mainloop::multiply.
  template <class DoChore, class DuringLast>
  RL_DEVICE void multiply(const WorkItem& work, Sums& sums, int chores, DoChore&& do_chore,
                          DuringLast&& during_last_stage) {
    BScales b_scales(params_.scales[1], lane_, work.batch(), [&](int i) {
      const int column = work.column + min(strip_.column(i / 2 % 8, i % 2), work.valid_columns - 1);
      return (strip_.is_up(i % 2) ? params_.first_rows[1] : params_.first_rows[0]) +
             column * params_.row_step;
    });
    AScales a_scales(params_.scales[0], threadIdx.x % kWarpgroupSize, work.batch(),
                     [&](int i) { return work.row + min(i, work.valid_rows - 1); });
    const auto fetch_scales = [&](int stage) {
      b_scales.fetch(stage);
      if constexpr (kScalesA) a_scales.fetch(stage);
    };
    int k = work.k_begin + ((strip_.way - this->stage_index()) & (Traits::kWays - 1));
    this->skip(min(k, work.k_end) - work.k_begin);
#pragma unroll
    for (float& sum : sums) sum = 0.0F;

    ptx::wait_for_previous_kernel();
    fetch_scales(k);
    for (int chore = 0; chore < chores; ++chore) do_chore(chore);
#pragma unroll 1
    for (; k < work.k_end; k += Traits::kWays) {
      b_scales.share(b_table_);
      if constexpr (kScalesA) {
        // A thread may fill one table while another still reads the last, but not the one before.
        a_turn_ ^= AScales::kFloats;
        a_scales.share(a_tables_ + a_turn_);
        ptx::named_barrier_sync(kFirstConsumerBarrier + consumer_, kWarpgroupSize);
      } else {
        __syncwarp();
      }
      fetch_scales(k + Traits::kWays);
      const auto origins = weights_.origins(ptx::shared_address(this->stage_data()) + params_.layout.a_bytes);
      multiply_stage(this->wait_for_stage(), origins, sums);
      this->skip(min(Traits::kWays, work.k_end - k));
      __syncwarp();
    }
    during_last_stage();
  }

 private:
  using Weights = WeightReader<Traits>;
  using BScales = ScaleTable<kWarpRows, Traits::kStageDepth / Traits::kScaleDepth, kWarpSize,
                             Traits::kForm == WeightForm::kFp4By16>;
  using AScales = ScaleTable<Traits::kRows, Traits::kStageDepth / kFp8StageDepth, kWarpgroupSize>;
  using Origins = typename Weights::Origins;
  static constexpr int kWarpsPerConsumer = kWarpgroupSize / kWarpSize;
  static constexpr bool kScalesA = is_float8(Traits::kDtype);

  // A batch of blocks is widened while the one before it is multiplied.
  static constexpr int kBatchDepth =
      !Traits::kFp4 ? Traits::kStageDepth : (Traits::kRows <= 16 ? 2 * Traits::kScaleDepth : kBlockDepth);
  static constexpr int kBatches = Traits::kStageDepth / kBatchDepth;
  static constexpr int kRunsPerBatch = kBatchDepth / Traits::kScaleDepth;
  static constexpr int kMmaDepth = kBlockDepth / Weights::kSteps;
  // An FP8 wgmma spans two of NVFP4's runs, so it is issued for each with the other's weights zero.
  static constexpr int kIssuesPerMma = ceil_div(kMmaDepth, Traits::kScaleDepth);
  static constexpr int kIssueDepth = kMmaDepth / kIssuesPerMma;
  using Batch = uint32_t[kBatchDepth / kIssueDepth][4];

  RL_DEVICE void multiply_stage(const Stage& stage, const Origins& b, Sums& sums) const {
    Batch batches[2];
    Sums partials[kRunsPerBatch] = {};
    Sums under_a_scale;
    widen(b, 0, batches[0]);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      issue(stage, batch, batches[batch % 2], partials);
      if (batch + 1 < kBatches) widen(b, batch + 1, batches[(batch + 1) % 2]);
      float2 b_scales[kRunsPerBatch];
#pragma unroll
      for (int i = 0; i < kRunsPerBatch; ++i)
        b_scales[i] = BScales::pair(b_table_, batch * kRunsPerBatch + i, lane_ / 4);
      ptx::wgmma_wait<0>();
      if (batch + 1 == kBatches) this->release(stage.index);
#pragma unroll
      for (int i = 0; i < kRunsPerBatch; ++i) {
        ptx::pin_registers(partials[i]);
        promote(batch * kRunsPerBatch + i, partials[i], b_scales[i], under_a_scale, sums);
      }
    }
  }

  RL_DEVICE void widen(const Origins& b, int batch, Batch& fragments) const {
#pragma unroll
    for (int block = 0; block < kBatchDepth / kBlockDepth; ++block) {
      typename Weights::Block widened;
      weights_.read(b, batch * kBatchDepth / kBlockDepth + block, widened);
#pragma unroll
      for (int i = 0; i < kBlockDepth / kIssueDepth; ++i) {
        auto& fragment = fragments[block * kBlockDepth / kIssueDepth + i];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          fragment[j] = kIssuesPerMma == 1 || j / 2 == i ? widened[i / kIssuesPerMma][j] : 0;
        ptx::pin_registers(fragment);
      }
    }
  }

  RL_DEVICE static void issue(const Stage& stage, int batch, const Batch& fragments,
                              Sums (&partials)[kRunsPerBatch]) {
    ptx::wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < kBatchDepth; depth += kIssueDepth) {
      const int bytes = (batch * kBatchDepth + depth / kMmaDepth * kMmaDepth) * size_of(Traits::kDtype);
      const int offset =
          bytes / kStageDepthBytes * Traits::kRows * kStageDepthBytes + bytes % kStageDepthBytes;
      ptx::RegisterWgmma<Traits::kDtype, Traits::kRows>::issue(
          partials[depth / Traits::kScaleDepth], fragments[depth / kIssueDepth],
          ptx::swizzled_descriptor(ptx::advanced(stage.a, offset)), depth % Traits::kScaleDepth != 0);
    }
    ptx::wgmma_commit();
  }

  RL_DEVICE void promote(int run, const Sums& partial, float2 b_pair, Sums& under_a_scale, Sums& sums) const {
    constexpr int kRunsPerAScale = kFp8StageDepth / Traits::kScaleDepth;
#pragma unroll
    for (int i = 0; i < Traits::kRows / 2; ++i) {
      const float b_scale = i / 2 % 2 == 0 ? b_pair.x : b_pair.y;
      const auto a_scale = [&] {
        const float2 pair = AScales::pair(a_tables_ + a_turn_, run / kRunsPerAScale, i / 4 * 4 + lane_ % 4);
        return i % 2 == 0 ? pair.x : pair.y;
      };
      if constexpr (!kScalesA) {
        sums[i] = fmaf(partial[i], b_scale, sums[i]);
      } else if constexpr (kRunsPerAScale == 1) {
        // As in a scaled tile, so that the bits are the same.
        sums[i] = fmaf(partial[i], a_scale() * b_scale, sums[i]);
      } else {
        float& part = under_a_scale[i];
        part = run % kRunsPerAScale == 0 ? partial[i] * b_scale : fmaf(partial[i], b_scale, part);
        if ((run + 1) % kRunsPerAScale == 0) sums[i] = fmaf(part, a_scale(), sums[i]);
      }
    }
    // Here, and not after the next batch has begun to overwrite the partial sums.
    ptx::pin_registers(kScalesA && (run + 1) % kRunsPerAScale != 0 ? under_a_scale : sums);
  }

  const SwappedGemmParams& params_;
  const unsigned lane_;
  const Strip<Traits> strip_;
  const Weights weights_;
  const int consumer_;
  float* b_table_;
  float* a_tables_;
  int a_turn_ = 0;
};

}  // namespace ridgeline::gpu
