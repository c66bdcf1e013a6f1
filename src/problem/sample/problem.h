// The problem of sampling a token from each row of logits.
//
// Top-k and top-p are each a threshold on the logits, which a radix selection finds. A kept token then wins a
// race of exponential clocks, whose rates are the weights: first among segments of the row, and then within
// the winning segment. So nothing is sorted, and rounding can never choose a token that was cut.
#pragma once

#include <cmath>

#include "core/activation.h"
#include "core/arithmetic.h"
#include "core/ordering.h"
#include "problem/random/problem.h"

namespace ridgeline {

inline constexpr int kSegmentLogits = 256;
// A round of radix selection decides this many, so that three passes over a row settle a float32.
inline constexpr int kSelectionBits = 11;
// Selection adds up probabilities as integers, so that their order does not matter.
inline constexpr float kWholeMass = 0x1p31F;

// One row's settings. Values that are out of range, or NaN, switch a rule off, or make the choice greedy.
struct SampleRules {
  float temperature = 1;
  int64_t top_k = 0;
  float top_p = 1;
  float min_p = 0;

  RL_HOST_DEVICE bool is_greedy(float most) const { return !(temperature > 0) || fabsf(most) == INFINITY; }
  RL_HOST_DEVICE bool cuts_by_count(int vocabulary) const { return top_k > 0 && top_k < vocabulary; }
  RL_HOST_DEVICE bool cuts_by_mass() const { return top_p < 1; }
  RL_HOST_DEVICE uint32_t wanted_mass() const {
    return larger(static_cast<uint32_t>(fmaxf(top_p, 0) * kWholeMass), 1U);
  }

  // A logit's probability, relative to that of the logit `most`.
  template <class Math>
  RL_HOST_DEVICE float weight(float logit, float most) const {
    constexpr float kSteepest = 1e30F;
    return logit == -INFINITY
               ? 0
               : Math::exp2((logit - most) * fminf(kLog2E * Math::reciprocal(temperature), kSteepest));
  }
  RL_HOST_DEVICE bool is_likely_enough(float weight) const { return !(weight < min_p) || weight == 1; }
};

// A range of keys that holds a threshold, and the amount that the keys in it must still make up.
struct Selection {
  uint32_t low;
  uint32_t high;
  uint32_t wanted;

  RL_HOST_DEVICE bool done() const { return low >= high; }
  RL_HOST_DEVICE bool holds(uint32_t key) const { return key >= low && key <= high; }
  RL_HOST_DEVICE int shift() const { return larger(32 - __builtin_clz(high - low) - kSelectionBits, 0); }

  // Bin 0 has the highest keys.
  RL_HOST_DEVICE uint32_t bin_of(uint32_t key) const { return (high - key) >> shift(); }
  RL_HOST_DEVICE Selection within(uint32_t bin, uint32_t amount_before) const {
    const uint32_t top = high - (bin << shift());
    return {top - smaller(top - low, (1U << shift()) - 1), top, wanted - amount_before};
  }
  RL_HOST_DEVICE Selection exhausted() const { return {low, low, 0}; }
};

struct SampleProblem {
  int64_t rows = 0;
  int vocabulary = 0;
  // A row's number among all of the call's decides its random numbers.
  int64_t first_row = 0;
  int64_t row_step = 0;
  Stream stream;
  SampleRules rules;
  Matrix logits;
  Matrix out;  // Of int32.
  // Each of these that is present has a row's setting, in place of that of `rules`.
  Matrix temperature;
  Indices top_k;
  Matrix top_p;
  Matrix min_p;

  RL_HOST_DEVICE int segments() const { return ceil_div(vocabulary, kSegmentLogits); }

  RL_HOST_DEVICE SampleRules rules_of(int64_t row) const {
    const auto of = [&](const Matrix& array, float usual) {
      return array.present() ? array.load({}, row, 0) : usual;
    };
    return {of(temperature, rules.temperature), top_k.present() ? top_k[row] : rules.top_k,
            of(top_p, rules.top_p), of(min_p, rules.min_p)};
  }

  // Keys leave out the bits that no logit of this dtype has.
  RL_HOST_DEVICE uint32_t key_of(float logit) const {
    return ordered_key(logit) >>
           (logits.dtype == Dtype::kFloat32 ? 0 : (logits.dtype == Dtype::kFloat16 ? 13 : 16));
  }

  // The entrant with the highest speed wins a race. A token's number is its index, and a segment's is the
  // complement of its index.
  RL_HOST_DEVICE float speed(WordPair key, int64_t row, uint32_t entrant, float weight) const {
    if (!(weight > 0)) return 0;
    const auto number = static_cast<uint32_t>(first_row + row * row_step);
    const uint32_t bits = stream.recipe.generator == Generator::kPhilox
                              ? philox(key, {{entrant, number, 0, 0}}).words[0]
                              : threefry(key, {number, entrant}).first;
    constexpr float kBelowOne = 0x1.fffffep-1F;
    return weight / -log1pf(-fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, kBelowOne));
  }
};

template <class Visit>
void for_each_address(SampleProblem& problem, Visit&& visit) {
  auto& [rows, vocabulary, first_row, row_step, stream, rules, logits, out, temperature, top_k, top_p,
         min_p] = problem;
  for_each_address(stream, visit);
  for (Matrix* matrix : {&logits, &out, &temperature, &top_p, &min_p}) visit(matrix->data);
  visit(top_k.data);
}

}  // namespace ridgeline
