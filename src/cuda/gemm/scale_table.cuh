// Turns a stage's scales for one strip from their stored bits into fp32. The warp's lanes each take a few,
// and share them through a table in shared memory.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/swapped_traits.cuh"
#include "cuda/ptx/fp8.cuh"

namespace ridgeline::gpu {

// kFp4By16's scales are E4M3. The others' are the top bits of an fp32: fp32 itself, bf16 or UE8M0.
template <class Traits>
class ScaleTable {
 public:
  static constexpr int kRuns = Traits::kStageDepth / Traits::kScaleDepth;
  static constexpr int kFloats = kRuns * kScaleTablePitch;

  // A lane keeps to one h and takes every fourth g, so all its rows start at the same place in a word.
  RL_DEVICE ScaleTable(const SwappedGemmParams& params, const WorkItem& work, const Strip<Traits>& strip,
                       unsigned lane, float* table)
      : params_(params), table_(table), first_run_(lane / kLanesPerRun) {
    const int g = lane % kLanesPerRun / 2;
    const int h = lane % 2;
    const int row = params.b_row(strip.is_up(h), work.column + strip.column(g, h));
    skew_ = ptx::keep(place_in_word(params.scales[1].row(work.batch(), row)));
    const int entry = strip.stage_row(g, h) >> (Traits::kFp4 ? 0 : params.words.entry_shift);
    entry_offset_ = ptx::keep(4 * (params.words.b_first + entry));
    own_ = ptx::keep(first_run_ * kScaleTablePitch + 2 * g + h);
  }

  // The warp must synchronise before and after this.
  RL_DEVICE void fill(const std::byte* words, int k) const {
    const ScaleSource& source = params_.scales[1];
    const int first_word = (skew_ + source.offset_of_run(k * kRuns)) & -4;
    if (kRuns < kRunsAtOnce && first_run_ >= kRuns) return;
    // All loads come before any store, which they could not pass.
    uint32_t bits[kOwnRuns][kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRuns; ++i) {
      const int offset = skew_ + source.offset_of_run(k * kRuns + first_run_ + i * kRunsAtOnce) - first_word;
      const auto* own =
          reinterpret_cast<const uint32_t*>(words + entry_offset_ + (offset & -4) * params_.words.b_pitch);
#pragma unroll
      for (int j = 0; j < kOwnRows; ++j) bits[i][j] = own[j * kLanesPerRun / 2] >> 8 * (offset & 3);
    }
#pragma unroll
    for (int i = 0; i < kOwnRuns; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnRows; ++j)
        table_[own_ + i * kRunsAtOnce * kScaleTablePitch + j * kLanesPerRun] = widen_scale(bits[i][j]);
    }
  }

  // Of rows h = 0 and 1.
  RL_DEVICE float2 pair(int run, int g) const {
    return reinterpret_cast<const float2*>(table_ + run * kScaleTablePitch)[g];
  }

 private:
  static constexpr int kLanesPerRun = Traits::kFp4 ? 8 : kWarpRows;
  static constexpr int kRunsAtOnce = kWarpSize / kLanesPerRun;
  static constexpr int kOwnRuns = ceil_div(kRuns, kRunsAtOnce);
  static constexpr int kOwnRows = kWarpRows / kLanesPerRun;

  // Bits above the scale's own are ignored.
  RL_DEVICE float widen_scale(uint32_t bits) const {
    if constexpr (Traits::kForm == WeightForm::kFp4By16)
      return widen_float16(ptx::widen_e4m3_pair_to_float16(bits));
    const ScaleSource& source = params_.scales[1];
    if (source.scale_bytes != 1) return same_bits<float>(bits << (32 - 8 * source.scale_bytes));
    // The largest UE8M0 becomes infinity, and zero times that is its NaN.
    const float scale = fmaxf(fabsf(same_bits<float>(bits << kFloatFractionBits)), 0x1p-127F);
    return fmaf(scale, 0.0F, scale);
  }

  const SwappedGemmParams& params_;
  float* table_;
  int first_run_;
  int skew_;
  int entry_offset_;
  int own_;
};

}  // namespace ridgeline::gpu
