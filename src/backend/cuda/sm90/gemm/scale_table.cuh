// Brings one strip's scales to its warp. They are copied as they are stored, several stages ahead: while the
// ring keeps the memory busy, even a load that hits in L2 takes about 2 us. The lanes then each turn a few
// into fp32, and share them through a table.
#pragma once

#include "backend/cuda/common/ptx/fp8.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"

namespace ridgeline::gpu {

// kFp4By16's scales are E4M3. The others' are the top bits of an fp32: fp32 itself, bf16 or UE8M0.
template <class Traits>
class ScaleTable {
 public:
  static constexpr int kAhead = scale_lookahead(Traits::kForm);

  // A lane copies for row 2g + h = lane % 16. It converts for that row or the one 8 away, which starts at the
  // same place in a word. `k` is the warp's first stage.
  RL_DEVICE ScaleTable(const SwappedGemmParams& params, const WorkItem& work, const Strip<Traits>& strip,
                       unsigned lane, int k, float* memory)
      : source_(params.scales[1]), layout_(params.words), lane_(lane), table_(memory) {
    const int h = lane % 2;
    const int column = strip.column(lane % kWarpRows / 2, h);
    const std::byte* row = source_.row(work.batch(), params.b_row(strip.is_up(h), work.column + column));
    skew_ = ptx::keep(reinterpret_cast<uintptr_t>(row) % sizeof(uint32_t));
    row_ = row - skew_;
    end_ = column < work.valid_columns ? skew_ + source_.row_bytes : 0;
    if constexpr (Traits::kFp4) {
      next_word_ = source_.offset_of_run(k * kRuns) / 4 + lane / kWarpRows;
      words_per_turn_ = source_.offset_of_run(kRuns) / 4 * Traits::kWays;
#pragma unroll
      for (int i = 0; i < kOwnRuns; ++i)
        locate(i, skew_ + source_.offset_of_run(first_run() + i * kRunsAtOnce));
    }
  }

  // For each of the warp's stages in turn, and for kAhead more. FP4's stages are a whole number of words
  // apart, so that nothing need be worked out again.
  RL_DEVICE void request(int k) {
    if constexpr (Traits::kFp4) {
      copy(next_word_, slot() + lane_);
#pragma unroll 1
      for (int word = 2; word < layout_.b_words; word += 2)
        copy(next_word_ + word, slot() + word * kWarpRows + lane_);
      next_word_ += words_per_turn_;
    } else if (lane_ < kWarpRows) {
      copy((skew_ + source_.offset_of_run(k)) / 4, slot() + lane_);
    }
    ptx::commit_copied_words();
    slot_ += layout_.b_words * kWarpRows;
    if (slot_ == kAhead * layout_.b_words * kWarpRows) slot_ = 0;
  }

  // From the oldest request, whose slot is then free.
  RL_DEVICE void fill(int k) {
    if constexpr (!Traits::kFp4) locate(0, (skew_ + source_.offset_of_run(k)) % 4U);
    ptx::wait_for_copied_words<kAhead - 1>();
    __syncwarp();
    // All loads come before any store, which they could not pass.
    uint32_t bits[kOwnRuns][kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRuns * kOwnRows; ++i)
      bits[i / kOwnRows][i % kOwnRows] =
          slot()[own_words_[i / kOwnRows] + i % kOwnRows * kLanesPerRun] >> shifts_[i / kOwnRows];
    float* own = table_ + first_run() * kScaleTablePitch + lane_ % kLanesPerRun;
#pragma unroll
    for (int i = 0; i < kOwnRuns * kOwnRows; ++i) {
      if (Traits::kFp4 || lane_ < kWarpRows)
        own[i / kOwnRows * kRunsAtOnce * kScaleTablePitch + i % kOwnRows * kLanesPerRun] =
            upcast_scale(bits[i / kOwnRows][i % kOwnRows]);
    }
    __syncwarp();
  }

  // Before the memory serves another tile.
  RL_DEVICE static void finish() {
    ptx::wait_for_copied_words<0>();
    __syncwarp();
  }

  // Of rows h = 0 and 1.
  RL_DEVICE float2 pair(int run) const {
    return reinterpret_cast<const float2*>(table_ + run * kScaleTablePitch)[lane_ / 4];
  }

 private:
  static constexpr int kRuns = Traits::kStageK / Traits::kScaleBlockK;
  static constexpr int kLanesPerRun = Traits::kFp4 ? 8 : kWarpRows;
  static constexpr int kRunsAtOnce = kWarpSize / kLanesPerRun;
  static constexpr int kOwnRuns = ceil_div(kRuns, kRunsAtOnce);
  static constexpr int kOwnRows = kWarpRows / kLanesPerRun;

  RL_DEVICE uint32_t* slot() const {
    return reinterpret_cast<uint32_t*>(table_ + kRuns * kScaleTablePitch) + slot_;
  }
  RL_DEVICE int first_run() const { return Traits::kFp4 ? lane_ / kLanesPerRun : 0; }

  // Notes where this lane's ith scale lies, from its offset in the words that its row has in a slot.
  RL_DEVICE void locate(int i, unsigned offset) {
    own_words_[i] = offset / 4 * kWarpRows + lane_ % kLanesPerRun;
    shifts_[i] = offset % 4 * 8;
    if constexpr (Traits::kFp4) {
      own_words_[i] = ptx::keep(own_words_[i]);
      shifts_[i] = ptx::keep(shifts_[i]);
    }
  }

  // Past the end of the row nothing is read, and the scales are finite.
  RL_DEVICE void copy(int word, uint32_t* destination) const {
    ptx::copy_word(destination, row_ + int64_t{word} * source_.word_step, min(max(end_ - 4 * word, 0), 4));
  }

  // Bits above the scale's own are ignored.
  RL_DEVICE float upcast_scale(uint32_t bits) const {
    if constexpr (Traits::kForm == WeightForm::kFp4By16)
      return upcast_float16(ptx::upcast_e4m3_pair_to_float16(bits));
    if (source_.scale_bytes != 1) return same_bits<float>(bits << (32 - 8 * source_.scale_bytes));
    // The largest UE8M0 becomes infinity, and zero times that is its NaN.
    const float scale = fmaxf(fabsf(same_bits<float>(bits << kFloatFractionBits)), 0x1p-127F);
    return fmaf(scale, 0.0F, scale);
  }

  const ScaleSource& source_;
  const WordLayout& layout_;
  const unsigned lane_;
  float* table_;          // The slots follow it.
  const std::byte* row_;  // Its first word.
  int skew_;              // Where in that word it starts.
  int end_;               // And where it ends. A row past the edge is empty.
  int next_word_ = 0;
  int words_per_turn_ = 0;
  uint32_t own_words_[kOwnRuns];
  uint32_t shifts_[kOwnRuns];
  int slot_ = 0;
};

}  // namespace ridgeline::gpu
