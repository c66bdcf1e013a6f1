// The scales that one warp needs for a stage, from any strides and types. Its lanes fetch them a stage ahead,
// each once, and share them as fp32 through shared memory. FP4 has too many for a side loader to keep up.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/ptx/execution.cuh"
#include "cuda/ptx/fp8.cuh"
#include "cuda/ptx/global_memory.cuh"

namespace ridgeline::gpu {

// A table has kRuns runs along K of kRows scales each. Unless they are E4M3, they are the top bits of an
// fp32: fp32 itself, bf16 or UE8M0, which one path serves without a branch.
template <int kRows, int kRuns, bool kE4m3 = false>
class WarpScales {
 public:
  static constexpr int kFloats = warp_scale_floats(kRows, kRuns);

  // Each of `rows(i)` is a row of the whole operand. Those past the tile's edge must repeat one inside.
  template <class Rows>
  RL_DEVICE WarpScales(const RunScales& feed, float* table, int lane, BatchIndex batch, Rows&& rows)
      : feed_(feed), table_(table), lane_(lane) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i)
      rows_[i] = feed.operand.scale_address(batch, feed.block_rows.divide(rows(own_row(i))).quotient, 0);
  }

  // Past the end of K the values are zeros, and the last scale serves them.
  RL_DEVICE void fetch(int stage) {
#pragma unroll
    for (int j = 0; j < kRunsPerLane; ++j) {
      const int offset = feed_.offset_of(min(stage * kRuns + own_run(j), feed_.last_run));
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i)
        bits_[j][i] = ptx::load_with_its_line(rows_[i] + offset, kE4m3 ? 1 : feed_.scale_bytes);
    }
  }

  // The warp must synchronise before and after this.
  RL_DEVICE void share() const {
#pragma unroll
    for (int j = 0; j < kRunsPerLane; ++j) {
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        if (kRows >= kRowsAtOnce || own_row(i) < kRows)
          table_[own_run(j) * kPitch + own_row(i)] = widen_scale(bits_[j][i]);
      }
    }
  }

  // Of rows 2 * index and the next.
  RL_DEVICE float2 pair(int run, int index) const {
    return reinterpret_cast<const float2*>(table_ + run * kPitch)[index];
  }

 private:
  static constexpr int kPitch = kFloats / kRuns;
  static constexpr int kLanesPerRow = kRuns < 8 ? kRuns : 8;
  static constexpr int kRunsPerLane = kRuns / kLanesPerRow;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
  static constexpr int kRowsPerLane = ceil_div(kRows, kRowsAtOnce);

  RL_DEVICE int own_row(int i) const { return lane_ / kLanesPerRow + i * kRowsAtOnce; }
  RL_DEVICE int own_run(int j) const { return lane_ % kLanesPerRow + j * kLanesPerRow; }

  RL_DEVICE float widen_scale(uint32_t bits) const {
    if constexpr (kE4m3) return widen_float16(ptx::widen_e4m3_pair_to_float16(bits));
    const auto scale = same_bits<float>(max(bits << feed_.shift, feed_.least_bits));
    // The largest UE8M0 has become infinity, and zero times that is its NaN.
    return feed_.scale_bytes == 1 ? fmaf(scale, 0.0F, scale) : scale;
  }

  const RunScales& feed_;
  float* table_;
  int lane_;
  const std::byte* rows_[kRowsPerLane];
  uint32_t bits_[kRunsPerLane][kRowsPerLane];
};

}  // namespace ridgeline::gpu
