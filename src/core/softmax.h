// The running statistics and the final normalisation of an online softmax, for every back end.
#pragma once

#include <cmath>

#include "core/activation.h"

namespace ridgeline {

inline constexpr float kNoScore = -INFINITY;  // The score of a key that is masked out for a query.

// The value to subtract from the scores before the exponential. While every score so far is masked, the row
// max is -inf, and any finite number will do instead.
RL_HOST_DEVICE float pivot_for(float most) { return most == kNoScore ? 0.0F : most; }

// Returns exp(score - row max). `Math` supplies exp2, as in core/activation.h.
template <class Math>
RL_HOST_DEVICE float share_of(float score, float most) {
  return Math::exp2((score - pivot_for(most)) * kLog2E);
}

// The row max, and the sum of exp(score - row max) over the scores so far.
struct SoftmaxTotal {
  float most = kNoScore;
  float sum = 0;
};

struct SoftmaxEnd {
  float factor;  // The factor for the output accumulators. If it is 0, the output is 0 whatever they hold.
  float log_sum_exp;

  RL_HOST_DEVICE float result_of(float acc) const { return factor == 0 ? 0.0F : acc * factor; }
};

// An attention sink counts as one more score, which has no value vector.
template <class Math>
RL_HOST_DEVICE SoftmaxEnd finish_softmax(SoftmaxTotal stats, float sink) {
  if (stats.sum == 0) return {0, sink};
  const float most = fmaxf(stats.most, sink);
  const float rescale = share_of<Math>(stats.most, most);
  const float sum = stats.sum * rescale + share_of<Math>(sink, most);
  return {rescale * Math::reciprocal(sum), most + Math::log2(sum) * (1 / kLog2E)};
}

}  // namespace ridgeline
