// Online softmax over a thread's two rows, one KV block at a time. Four lanes share a row.
//
// A row's pivot, which is subtracted before the exponential, may lag behind the row max. Most blocks then
// need no exchange between lanes, and no rescaling of the accumulators.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/attention/thread_place.cuh"
#include "backend/cuda/common/ptx/math.cuh"

namespace ridgeline::gpu {

// Makes a row's factor positive. Its sign, or its being NaN, must already have been moved into Q.
RL_DEVICE float positive_scale(float scale) { return fmaxf(fabsf(scale), kLeastFoldedScale); }

// The pivot and row sum of a thread's two rows. The sum is only this lane's share.
struct RowTotals {
  SoftmaxTotal rows[2];

  // Returns the pivot and the complete sum of row h. The whole warp must call this.
  RL_DEVICE SoftmaxTotal whole(int h) const {
    float sum = rows[h].sum;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    return {rows[h].most, sum};
  }
};

template <class Traits>
class OnlineSoftmax {
 public:
  RL_DEVICE void restart() {
#pragma unroll
    for (SoftmaxTotal& row : rows_) row = {};
  }

  // Raises the pivots if this block's scores need it, and computes the factors that rescale earlier blocks.
  RL_DEVICE void update_pivots(typename Traits::Scores& scores, ScoreScale scale) {
    const float own_maxes[] = {own_max_of(scores, 0) * scale.rows[0], own_max_of(scores, 1) * scale.rows[1]};
    moved_ = ptx::any_lane(may_move(0, own_maxes[0]) || may_move(1, own_maxes[1]));
    if (moved_) {
      move_pivots(own_maxes, scale, scores);
    } else {
      rescale_factors_[0] = rescale_factors_[1] = 1;
    }
  }

  // The same for a block that is unlikely to move them. Floats that are not negative compare as their bits
  // do, and Hopper takes the maximum of three integers in one instruction.
  RL_DEVICE void check_pivots(typename Traits::Scores& scores, ScoreScale scale) {
    bool moves = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      int bounds[2] = {};
#pragma unroll
      for (int i = 0; i < Traits::kKeys / 8; ++i)
        bounds[i % 2] = max(bounds[i % 2], max(same_bits<int>(scores[4 * i + 2 * h]),
                                               same_bits<int>(scores[4 * i + 2 * h + 1])));
      moves |= may_move(h, same_bits<float>(max(bounds[0], bounds[1])) * scale.rows[h]);
    }
    if (ptx::any_lane(moves)) [[unlikely]] {
      update_pivots(scores, scale);
    } else {
      moved_ = false;
      rescale_factors_[0] = rescale_factors_[1] = 1;
    }
  }

  // Replaces scores with exp(score - pivot), and adds those to the row sums.
  template <int kBegin = 0, int kEnd = Traits::kKeys / 2>
  RL_DEVICE void exponentiate(typename Traits::Scores& scores, ScoreScale scale) {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = ptx::FastMath::exp2(fmaf(scores[i], scale.units[half_of(i)], offset_of(half_of(i))));
      rows_[half_of(i)].sum += scores[i];
    }
  }

  // Rescales the accumulators of earlier blocks to the new pivots.
  template <int kCount>
  RL_DEVICE void rescale(float (&acc)[kCount]) const {
    if (!moved_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] *= rescale_factors_[half_of(i)];
  }

  RL_DEVICE float rescale_factor(int h) const { return rescale_factors_[h]; }
  RL_DEVICE RowTotals totals() const { return {{rows_[0], rows_[1]}}; }

 private:
  // The offset, which is the pivot times log2(e), is rounded, and its error goes into every probability. At
  // this magnitude the error is 2^-17.
  static constexpr float kLargestPivot = 176;

  // A large pivot has already been subtracted, and a pivot of -inf has only scores of -inf.
  RL_DEVICE float offset_of(int h) const {
    return fabsf(rows_[h].most) > kLargestPivot ? 0 : -rows_[h].most * kLog2E;
  }

  // The highest score that leaves the pivot where it is. Its probability is at most 64, and no more than this
  // lane has summed. So a key that dominates a row is its pivot, and has a probability of 1, which rounding
  // to 16 bits leaves exact.
  RL_DEVICE float limit_of(int h) const {
    constexpr float kMostDoublings = 6;
    const float slack = __saturatef(ptx::FastMath::log2(rows_[h].sum) * (1 / kMostDoublings));
    return fmaf(slack, kMostDoublings / kLog2E, rows_[h].most);
  }

  RL_DEVICE bool may_move(int h, float score) const {
    return !(score <= limit_of(h)) || fabsf(rows_[h].most) > kLargestPivot;
  }

  RL_DEVICE static float own_max_of(const typename Traits::Scores& scores, int h) {
    // Two dependency chains, so that each instruction need not wait for the one before.
    float own_max[2] = {scores[2 * h], scores[2 * h + 1]};
#pragma unroll
    for (int i = 2; i < Traits::kKeys / 4; ++i)
      own_max[i % 2] = fmaxf(own_max[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
    return fmaxf(own_max[0], own_max[1]);
  }

  // A row's pivot depends on no other row, so neither do its bits.
  RL_DEVICE void move_pivots(const float (&own_maxes)[2], ScoreScale scale, typename Traits::Scores& scores) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float row_max = own_maxes[h];
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2)
        row_max = fmaxf(row_max, __shfl_xor_sync(~0U, row_max, distance));
      const bool moves =
          (__ballot_sync(~0U, own_maxes[h] > limit_of(h)) >> (ptx::lane_index() & ~3) & 15) != 0;
      const float most = moves ? row_max : rows_[h].most;
      rescale_factors_[h] = ptx::FastMath::exp2((rows_[h].most - pivot_for(most)) * kLog2E);
      rows_[h] = {most, rows_[h].sum * rescale_factors_[h]};
    }
    if (ptx::any_lane(has_large_pivot(0) || has_large_pivot(1))) [[unlikely]]
      subtract_large_pivots(scale, scores);
  }

  RL_DEVICE bool has_large_pivot(int h) const { return fabsf(pivot_for(rows_[h].most)) > kLargestPivot; }

  // Subtracts a large pivot from the rounded scaled scores, and takes the scale out again. Other rows keep
  // their bits.
  RL_DEVICE void subtract_large_pivots(ScoreScale scale, typename Traits::Scores& scores) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!has_large_pivot(h)) continue;
      const float inverse = ptx::FastMath::reciprocal(scale.rows[h]);
#pragma unroll
      for (int i = 0; i < Traits::kKeys / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * h + i % 2];
        score = (score * scale.rows[h] - rows_[h].most) * inverse;
      }
    }
  }

  SoftmaxTotal rows_[2];
  float rescale_factors_[2] = {};
  bool moved_ = false;
};

}  // namespace ridgeline::gpu
