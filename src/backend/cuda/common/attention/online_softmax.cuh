// The softmax of a thread's two rows, block by block. Four lanes share a row.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

// In the scores' own unit, and with only this lane's share of the sums.
struct RowTotals {
  SoftmaxTotal rows[2];

  // The whole warp calls this.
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

  // Moves each row's pivot to its largest score so far.
  RL_DEVICE void raise_pivots(typename Traits::Scores& scores) {
    const float unit = params_.exponent_unit;
    float pivots[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float most = largest(scores, h);
      pivots[h] = pivot_for(most);
      shrinks_[h] = ptx::FastMath::exp2((rows_[h].most - pivots[h]) * unit);
      offsets_[h] = -pivots[h] * unit;
      rows_[h] = {most, rows_[h].sum * shrinks_[h]};
    }
    if (ptx::any_lane(fmaxf(fabsf(offsets_[0]), fabsf(offsets_[1])) > kLargestOffset)) [[unlikely]]
      subtract_large_pivots(pivots, offsets_, scores);
  }

  // Turns scores into weights under the pivots.
  template <int kBegin = 0, int kEnd = Traits::kKeys / 2>
  RL_DEVICE void weigh(typename Traits::Scores& scores) {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = ptx::FastMath::exp2(fmaf(scores[i], params_.exponent_unit, offsets_[half_of(i)]));
      rows_[half_of(i)].sum += scores[i];
    }
  }

  // Brings the sums of earlier blocks under them too. In a long row they seldom change, but a
  // few sums take less time than asking.
  RL_DEVICE void shrink(typename Traits::Accumulators& acc) const {
    if (Traits::kHeadDimV > kFewSums && !ptx::any_lane(shrinks_[0] != 1 || shrinks_[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < Traits::kHeadDimV / 2; ++i) acc[i] *= shrinks_[half_of(i)];
  }

  RL_DEVICE RowTotals totals() const { return {{rows_[0], rows_[1]}}; }

 private:
  // An offset is rounded, and its error goes into every weight. This one's is 2^-17.
  static constexpr float kLargestOffset = 256;
  static constexpr int kFewSums = 80;

  RL_DEVICE float largest(const typename Traits::Scores& scores, int h) const {
    // Two chains, so that each instruction need not wait for the one before.
    float most[2] = {rows_[h].most, scores[2 * h + 1]};
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 4; ++i) {
      if (i != 1) most[i % 2] = fmaxf(most[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
    }
    float found = fmaxf(most[0], most[1]);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      found = fmaxf(found, __shfl_xor_sync(~0U, found, distance));
    return found;
  }

  // Other rows keep their bits.
  RL_DEVICE static void subtract_large_pivots(float (&pivots)[2], float (&offsets)[2],
                                              typename Traits::Scores& scores) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool large = fabsf(offsets[h]) > kLargestOffset;
      pivots[h] = large ? pivots[h] : 0;
      offsets[h] = large ? 0 : offsets[h];
    }
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 2; ++i) scores[i] -= pivots[half_of(i)];
  }

  const AttentionParams& params_;
  SoftmaxTotal rows_[2];
  float shrinks_[2] = {};
  float offsets_[2] = {};
};

}  // namespace ridgeline::gpu
