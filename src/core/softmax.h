// The end of a softmax that was taken piece by piece, for every back end.
#pragma once

#include <cmath>

#include "core/activation.h"

namespace ridgeline {

inline constexpr float kNoScore = -INFINITY;  // That of a key which a query does not see.

// What to take from the scores before the exponential. With no score yet, any finite number will do.
RL_HOST_DEVICE float pivot_for(float most) { return most == kNoScore ? 0.0F : most; }

// exp(score - most). `Math` is as for the activations.
template <class Math>
RL_HOST_DEVICE float share_of(float score, float most) {
  return Math::exp2((score - pivot_for(most)) * kLog2E);
}

// The sum of exp(score - most), where `most` is the largest score.
struct SoftmaxTotal {
  float most = kNoScore;
  float sum = 0;
};

struct SoftmaxEnd {
  float factor;  // For the values' weighted sum. If it is 0, the result is 0 whatever that holds.
  float log_sum_exp;

  RL_HOST_DEVICE float result_of(float weighted) const { return factor == 0 ? 0.0F : weighted * factor; }
};

// A sink is one more score, which has no value.
template <class Math>
RL_HOST_DEVICE SoftmaxEnd finish_softmax(SoftmaxTotal total, float sink) {
  if (total.sum == 0) return {0, sink};
  const float most = fmaxf(total.most, sink);
  const float share = share_of<Math>(total.most, most);
  const float sum = total.sum * share + share_of<Math>(sink, most);
  return {share * Math::reciprocal(sum), most + Math::log2(sum) * (1 / kLog2E)};
}

}  // namespace ridgeline
