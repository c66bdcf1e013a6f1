// Online softmax over a thread's two rows, one KV block at a time. Four lanes share a row.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/attention/thread_place.cuh"
#include "backend/cuda/common/ptx/math.cuh"

namespace ridgeline::gpu {

// The row max and row sum of a thread's two rows. The max is not yet multiplied by `score_unit`, and the sum
// is only this lane's share.
struct RowTotals {
  SoftmaxTotal rows[2];

  // Returns the scaled max and the complete sum of row h. The whole warp must call this.
  RL_DEVICE SoftmaxTotal whole(int h, float score_unit) const {
    float sum = rows[h].sum;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    return {rows[h].most * score_unit, sum};
  }
};

template <class Traits>
class OnlineSoftmax {
 public:
  RL_DEVICE explicit OnlineSoftmax(const AttentionParams& params) : params_(params) {}

  RL_DEVICE void restart() {
#pragma unroll
    for (SoftmaxTotal& row : rows_) row = {};
  }

  // Updates each row max with this block's scores, and computes the factor that rescales earlier blocks.
  RL_DEVICE void update_row_max(typename Traits::Scores& scores) {
    const float unit = params_.exponent_unit;
    float row_maxes[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float row_max = row_max_of(scores, h);
      row_maxes[h] = pivot_for(row_max);
      rescale_factors_[h] = ptx::FastMath::exp2((rows_[h].most - row_maxes[h]) * unit);
      offsets_[h] = -row_maxes[h] * unit;
      rows_[h] = {row_max, rows_[h].sum * rescale_factors_[h]};
    }
    if (ptx::any_lane(fmaxf(fabsf(offsets_[0]), fabsf(offsets_[1])) > kLargestOffset)) [[unlikely]]
      subtract_large_maxes(row_maxes, offsets_, scores);
  }

  // Replaces scores with exp(score - row max), and adds those to the row sums.
  template <int kBegin = 0, int kEnd = Traits::kKeys / 2>
  RL_DEVICE void exponentiate(typename Traits::Scores& scores) {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = ptx::FastMath::exp2(fmaf(scores[i], params_.exponent_unit, offsets_[half_of(i)]));
      rows_[half_of(i)].sum += scores[i];
    }
  }

  // Rescales the accumulators of earlier blocks to the new row max. The max seldom changes in a long row, but
  // with few accumulators the multiplications take less time than the test.
  RL_DEVICE void rescale(typename Traits::Accumulators& acc) const {
    if (Traits::kHeadDimV > kAlwaysRescaledHeadDim &&
        !ptx::any_lane(rescale_factors_[0] != 1 || rescale_factors_[1] != 1))
      return;
#pragma unroll
    for (int i = 0; i < Traits::kHeadDimV / 2; ++i) acc[i] *= rescale_factors_[half_of(i)];
  }

  RL_DEVICE RowTotals totals() const { return {{rows_[0], rows_[1]}}; }

 private:
  // The offset, which is the scaled row max, is rounded, and its error goes into every probability. At this
  // magnitude the error is 2^-17.
  static constexpr float kLargestOffset = 256;
  static constexpr int kAlwaysRescaledHeadDim = 80;

  RL_DEVICE float row_max_of(const typename Traits::Scores& scores, int h) const {
    // Two dependency chains, so that each instruction need not wait for the one before.
    float row_max[2] = {rows_[h].most, scores[2 * h + 1]};
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 4; ++i) {
      if (i != 1) row_max[i % 2] = fmaxf(row_max[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
    }
    float found = fmaxf(row_max[0], row_max[1]);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      found = fmaxf(found, __shfl_xor_sync(~0U, found, distance));
    return found;
  }

  // Subtracts the row max before scaling in rows whose offset is too large. Other rows keep their bits.
  RL_DEVICE static void subtract_large_maxes(float (&row_maxes)[2], float (&offsets)[2],
                                             typename Traits::Scores& scores) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool large = fabsf(offsets[h]) > kLargestOffset;
      row_maxes[h] = large ? row_maxes[h] : 0;
      offsets[h] = large ? 0 : offsets[h];
    }
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 2; ++i) scores[i] -= row_maxes[half_of(i)];
  }

  const AttentionParams& params_;
  SoftmaxTotal rows_[2];
  float rescale_factors_[2] = {};
  float offsets_[2] = {};
};

}  // namespace ridgeline::gpu
