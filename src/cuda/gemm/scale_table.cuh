// The scales that some of a swapped tile's threads need for a stage, from any strides. They fetch them a
// stage ahead, each once, and share them as fp32 through shared memory. FP4 has too many for a side loader to
// keep up.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/ptx/fp8.cuh"
#include "cuda/ptx/global_memory.cuh"

namespace ridgeline::gpu {

// kRuns runs along K of kRows scales each. Unless they are E4M3, they are the top bits of an fp32: fp32
// itself, bf16 or UE8M0.
template <int kRows, int kRuns, int kThreads, bool kE4m3 = false>
class ScaleTable {
 public:
  static constexpr int kFloats = scale_table_floats(kRows, kRuns);

  // Each of `rows(i)` is a row of the whole operand. Those past the tile's edge must repeat one inside.
  template <class Rows>
  RL_DEVICE ScaleTable(const RunScales& feed, int thread, BatchIndex batch, Rows&& rows)
      : feed_(feed), thread_(thread), matrix_(feed.matrix(batch)) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) row_offsets_[i] = feed.row_offset(rows(own_row(i)));
  }

  // Past the end of K the values are zeros, and the last scale serves them.
  RL_DEVICE void fetch(int stage) {
    const std::byte* addresses[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int run = min(stage * kRuns + own_run(i / kOwnRows), feed_.last_run);
      addresses[i] = matrix_ + (row_offsets_[i % kOwnRows] + feed_.run_offset(run));
    }
    if (kE4m3 || feed_.scale_bytes == 1) {
      load<1>(addresses);
    } else if (feed_.scale_bytes == 2) {
      load<2>(addresses);
    } else {
      load<4>(addresses);
    }
  }

  // The threads must synchronise before and after this.
  RL_DEVICE void share(float* table) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int row = own_row(i % kOwnRows);
      const uint32_t bits = bits_[0][i] | bits_[1 % kSets][i] | bits_[2 % kSets][i];
      if (kRows >= kRowsAtOnce || row < kRows)
        table[own_run(i / kOwnRows) * kPitch + row] = widen_scale(bits);
    }
  }

  // Of rows 2 * index and the next.
  RL_DEVICE static float2 pair(const float* table, int run, int index) {
    return reinterpret_cast<const float2*>(table + run * kPitch)[index];
  }

 private:
  static constexpr int kPitch = kFloats / kRuns;
  static constexpr int kThreadsPerRow = kRuns < 8 ? kRuns : 8;
  static constexpr int kRowsAtOnce = kThreads / kThreadsPerRow;
  static constexpr int kOwnRows = ceil_div(kRows, kRowsAtOnce);
  static constexpr int kOwn = kOwnRows * kRuns / kThreadsPerRow;
  // A few loads are predicated, not branched around, and one that is predicated off still waits for an
  // earlier one to its register. So each size then has its own.
  static constexpr int kSets = kOwn == 1 ? 3 : 1;

  RL_DEVICE int own_row(int i) const { return thread_ / kThreadsPerRow + i * kRowsAtOnce; }
  RL_DEVICE int own_run(int i) const { return thread_ % kThreadsPerRow + i * kThreadsPerRow; }

  template <int kBytes>
  RL_DEVICE void load(const std::byte* (&addresses)[kOwn]) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      bits_[kBytes / 2 % kSets][i] = ptx::load_with_its_line<kBytes>(addresses[i]);
  }

  RL_DEVICE float widen_scale(uint32_t bits) const {
    if constexpr (kE4m3) return widen_float16(ptx::widen_e4m3_pair_to_float16(bits));
    const auto scale = same_bits<float>(max(bits << feed_.shift, feed_.least_bits));
    // The largest UE8M0 has become infinity, and zero times that is its NaN.
    return feed_.scale_bytes == 1 ? fmaf(scale, 0.0F, scale) : scale;
  }

  const RunScales& feed_;
  unsigned thread_;
  const std::byte* matrix_;
  int row_offsets_[kOwnRows];
  uint32_t bits_[kSets][kOwn] = {};
};

}  // namespace ridgeline::gpu
