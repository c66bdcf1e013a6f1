// Loads the weight scales of one warp's strip in a swapped tile. They are copied as they are stored, several
// stages ahead: while the pipeline keeps the memory busy, even a load that hits in L2 takes about 2 us. The
// lanes then each upcast a few to fp32, and share them through a table.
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
      next_word_ = source_.offset_of_block(k * kScaleBlocks) / 4 + lane / kWarpRows;
      words_per_request_ = source_.offset_of_block(kScaleBlocks) / 4 * Traits::kWays;
#pragma unroll
      for (int i = 0; i < kOwnBlocks; ++i)
        locate(i, skew_ + source_.offset_of_block(first_block() + i * kBlocksAtOnce));
    }
  }

  // Starts copying stage k's scales. It is called for each of the warp's stages in order, and for kAhead
  // more. FP4's stages are a whole number of words apart, so that no offset need be computed again.
  RL_DEVICE void request(int k) {
    if constexpr (Traits::kFp4) {
      copy(next_word_, slot() + lane_);
#pragma unroll 1
      for (int word = 2; word < layout_.b_words; word += 2)
        copy(next_word_ + word, slot() + word * kWarpRows + lane_);
      next_word_ += words_per_request_;
    } else if (lane_ < kWarpRows) {
      copy((skew_ + source_.offset_of_block(k)) / 4, slot() + lane_);
    }
    ptx::commit_copied_words();
    slot_ += layout_.b_words * kWarpRows;
    if (slot_ == kAhead * layout_.b_words * kWarpRows) slot_ = 0;
  }

  // Fills the table from the oldest request, whose slot is then free.
  RL_DEVICE void fill(int k) {
    if constexpr (!Traits::kFp4) locate(0, (skew_ + source_.offset_of_block(k)) % 4U);
    ptx::wait_for_copied_words<kAhead - 1>();
    __syncwarp();
    // All loads come before any store, since the compiler could not move them past one.
    uint32_t bits[kOwnBlocks][kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnBlocks * kOwnRows; ++i)
      bits[i / kOwnRows][i % kOwnRows] =
          slot()[own_words_[i / kOwnRows] + i % kOwnRows * kLanesPerBlock] >> shifts_[i / kOwnRows];
    float* own = table_ + first_block() * kScaleTablePitch + lane_ % kLanesPerBlock;
#pragma unroll
    for (int i = 0; i < kOwnBlocks * kOwnRows; ++i) {
      if (Traits::kFp4 || lane_ < kWarpRows)
        own[i / kOwnRows * kBlocksAtOnce * kScaleTablePitch + i % kOwnRows * kLanesPerBlock] =
            upcast_scale(bits[i / kOwnRows][i % kOwnRows]);
    }
    __syncwarp();
  }

  // Must be called before the memory serves another tile.
  RL_DEVICE static void finish() {
    ptx::wait_for_copied_words<0>();
    __syncwarp();
  }

  // Returns the scales of the thread's rows h = 0 and 1.
  RL_DEVICE float2 pair(int block) const {
    return reinterpret_cast<const float2*>(table_ + block * kScaleTablePitch)[lane_ / 4];
  }

 private:
  static constexpr int kScaleBlocks = Traits::kStageK / Traits::kScaleBlockK;
  static constexpr int kLanesPerBlock = Traits::kFp4 ? 8 : kWarpRows;
  static constexpr int kBlocksAtOnce = kWarpSize / kLanesPerBlock;
  static constexpr int kOwnBlocks = ceil_div(kScaleBlocks, kBlocksAtOnce);
  static constexpr int kOwnRows = kWarpRows / kLanesPerBlock;

  RL_DEVICE uint32_t* slot() const {
    return reinterpret_cast<uint32_t*>(table_ + kScaleBlocks * kScaleTablePitch) + slot_;
  }
  RL_DEVICE int first_block() const { return Traits::kFp4 ? lane_ / kLanesPerBlock : 0; }

  // Notes where this lane's ith scale lies, from its offset in the words that its row has in a slot.
  RL_DEVICE void locate(int i, unsigned offset) {
    own_words_[i] = offset / 4 * kWarpRows + lane_ % kLanesPerBlock;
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
  float* table_;          // The slots of copied words follow the table.
  const std::byte* row_;  // The first word of the row's scales.
  int skew_;              // The byte in that word at which the row starts.
  int end_;               // The byte at which the row ends. A row past the edge is empty.
  int next_word_ = 0;
  int words_per_request_ = 0;
  uint32_t own_words_[kOwnBlocks];
  uint32_t shifts_[kOwnBlocks];
  int slot_ = 0;
};

}  // namespace ridgeline::gpu
