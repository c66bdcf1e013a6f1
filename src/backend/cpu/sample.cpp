// The CPU kernel that samples tokens.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "problem/sample/problem.h"

namespace ridgeline::cpu {
namespace {

// Returns the highest key such that the amounts of the logits from there up reach what is wanted.
template <class Amount>
uint32_t threshold(const SampleProblem& problem, std::span<const float> logits, Selection range,
                   Amount&& amount_of) {
  while (!range.done()) {
    uint32_t bins[1 << kSelectionBits] = {};
    for (size_t token = 0; token < logits.size(); ++token) {
      if (const uint32_t key = problem.key_of(logits[token]); range.holds(key))
        bins[range.bin_of(key)] += amount_of(token);
    }
    uint32_t bin = 0;
    uint32_t before = 0;
    while (bin < std::size(bins) && before + bins[bin] < range.wanted) before += bins[bin++];
    range = bin < std::size(bins) ? range.within(bin, before) : range.exhausted();
  }
  return range.low;
}

// Returns each token's weight, which is 0 if a rule cuts it.
std::vector<float> kept_weights(const SampleProblem& problem, const SampleRules& rules,
                                std::span<const float> logits, float most) {
  const uint32_t highest = problem.key_of(most);
  uint32_t lowest = problem.key_of(-INFINITY);
  if (rules.cuts_by_count(problem.vocabulary))
    lowest = threshold(problem, logits, {lowest, highest, static_cast<uint32_t>(rules.top_k)},
                       [](size_t) { return 1U; });
  std::vector<float> weights(logits.size());
  std::ranges::transform(logits, weights.begin(), [&](float logit) {
    return problem.key_of(logit) >= lowest ? rules.weight<LibraryMath>(logit, most) : 0;
  });
  if (rules.cuts_by_mass()) {
    const auto unit = static_cast<float>(kWholeMass / std::reduce(weights.begin(), weights.end(), 0.0));
    lowest = threshold(problem, logits, {lowest, highest, rules.wanted_mass()},
                       [&](size_t token) { return static_cast<uint32_t>(rintf(weights[token] * unit)); });
  }
  for (size_t token = 0; token < logits.size(); ++token) {
    if (problem.key_of(logits[token]) < lowest || !rules.is_likely_enough(weights[token])) weights[token] = 0;
  }
  return weights;
}

int sample_row(const SampleProblem& problem, int64_t row) {
  std::vector<float> logits(problem.vocabulary);
  pack_rows(problem.logits, {{}, row, 0, 1, problem.vocabulary}, logits.data(), 0);
  std::ranges::transform(logits, logits.begin(), nan_as_lowest);
  const auto most = std::ranges::max_element(logits);
  const SampleRules rules = problem.rules_of(row);
  if (rules.is_greedy(*most)) return static_cast<int>(most - logits.begin());

  const std::vector<float> weights = kept_weights(problem, rules, logits, *most);
  const WordPair key = problem.stream.current_key();
  const auto end_of = [&](int segment) {
    return smaller((segment + 1) * kSegmentLogits, problem.vocabulary);
  };
  const auto winner = [](int begin, int end, auto&& speed_of) {
    std::vector<float> speeds;
    for (int entrant = begin; entrant < end; ++entrant) speeds.push_back(speed_of(entrant));
    return begin + static_cast<int>(std::ranges::max_element(speeds) - speeds.begin());
  };
  const int segment = winner(0, problem.segments(), [&](int each) {
    return problem.speed(
        key, row, ~each,
        std::reduce(weights.begin() + int64_t{each} * kSegmentLogits, weights.begin() + end_of(each)));
  });
  return winner(segment * kSegmentLogits, end_of(segment),
                [&](int token) { return problem.speed(key, row, token, weights[token]); });
}

void sample(const SampleProblem& problem, const Context& context) {
  parallel_for(problem.rows, context.threads, [&](int64_t row) {
    write_at(problem.out.address({}, row, 0), int32_t{sample_row(problem, row)});
  });
}

const Registration<SampleProblem> kSample({sample});

}  // namespace
}  // namespace ridgeline::cpu
