// A router's choice of experts for each token, and the algorithm that every back end makes it by.
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/matrix.h"
#include "core/ordering.h"

namespace ridgeline {

struct RouteProblem {
  static constexpr int kMostExperts = 4096;

  int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  int groups = 1;
  int top_groups = 1;
  bool is_sigmoid = false;
  bool renormalizes = false;
  float scale = 1;
  Matrix logits;
  Matrix bias;
  Matrix ids;  // Of int32.
  Matrix weights;

  RL_HOST_DEVICE int scratch_words() const { return 2 * experts + groups; }
};

template <class Visit>
void for_each_address(RouteProblem& problem, Visit&& visit) {
  auto& [tokens, experts, top_k, groups, top_groups, is_sigmoid, renormalizes, scale, logits, bias, ids,
         weights] = problem;
  for (Matrix* matrix : {&logits, &bias, &ids, &weights}) visit(matrix->data);
}

// Routes one token. `Lanes` are the threads that share it: they have a count, an index, a barrier, and a sum
// and a maximum over all of them.
template <class Lanes>
class Router {
 public:
  RL_HOST_DEVICE Router(const RouteProblem& problem, uint32_t* scratch)
      : problem_(problem),
        keys_(scratch),
        scores_(scratch + problem.experts),
        group_keys_(scores_ + problem.experts) {}

  RL_HOST_DEVICE void route(int64_t token) const {
    route(token, [&](int choice, int32_t expert, float weight) {
      write_at(problem_.ids.address({}, token, choice), expert);
      problem_.weights.store({}, token, choice, weight);
    });
  }

  // One of the lanes calls take(choice, expert, weight) for each choice.
  template <class Take>
  RL_HOST_DEVICE void route(int64_t token, Take&& take) const {
    score(token);
    if (problem_.top_groups < problem_.groups) drop_groups();
    float sum = 0;
    for (int choice = 0; choice < problem_.top_k; ++choice) {
      const int expert = take_best(keys_, problem_.experts);
      sum += score_of(expert);
      // A taken expert's key says which choice it was.
      if (owns(expert)) keys_[expert] = choice + 1;
    }
    // DeepSeek's routers add this, since every sigmoid may be zero.
    constexpr float kLeastSum = 1e-20F;
    const float factor = problem_.renormalizes ? problem_.scale / (sum + kLeastSum) : problem_.scale;
    for_own(problem_.experts, [&](int expert) {
      if (keys_[expert] == 0 || keys_[expert] > RouteProblem::kMostExperts) return;
      take(static_cast<int>(keys_[expert]) - 1, expert, score_of(expert) * factor);
    });
    Lanes::synchronise();
  }

 private:
  RL_HOST_DEVICE static bool owns(int index) { return index % Lanes::kCount == Lanes::index(); }
  RL_HOST_DEVICE float score_of(int expert) const { return same_bits<float>(scores_[expert]); }

  template <class Visit>
  RL_HOST_DEVICE static void for_own(int count, Visit&& visit) {
    for (int index = Lanes::index(); index < count; index += Lanes::kCount) visit(index);
  }

  // Fills in each expert's score, and the key that it is chosen by. Every key is above kMostExperts.
  RL_HOST_DEVICE void score(int64_t token) const {
    const int experts = problem_.experts;
    Lanes::load_row(problem_.logits, token, experts, scores_);
    if (problem_.bias.present()) Lanes::load_row(problem_.bias, 0, experts, keys_);
    uint32_t highest = 0;
    for_own(experts,
            [&](int expert) { highest = larger(highest, ordered_key(nan_as_lowest(score_of(expert)))); });
    const float most = value_of_key(Lanes::maximum(highest));
    float sum = 0;
    if (!problem_.is_sigmoid) for_own(experts, [&](int expert) { sum += expf(score_of(expert) - most); });
    sum = Lanes::sum(sum);
    for_own(experts, [&](int expert) {
      const float logit = score_of(expert);
      const float score = problem_.is_sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - most) / sum;
      // Logits that differ may round to one score.
      keys_[expert] = ordered_key(
          nan_as_lowest(problem_.bias.present() ? score + same_bits<float>(keys_[expert]) : logit));
      scores_[expert] = same_bits<uint32_t>(score);
    });
    Lanes::synchronise();
  }

  // Returns the first index with the highest key, and sets that key to 0.
  RL_HOST_DEVICE static int take_best(uint32_t* keys, int count) {
    uint32_t highest = 0;
    int best = 0;
    for_own(count, [&](int index) {
      if (keys[index] <= highest) return;
      highest = keys[index];
      best = index;
    });
    const bool has_best = Lanes::maximum(highest) == highest;
    best = static_cast<int>(~Lanes::maximum(has_best ? ~static_cast<uint32_t>(best) : 0));
    if (owns(best)) keys[best] = 0;
    return best;
  }

  // A group counts by its best expert, or with a bias by the sum of its best two.
  RL_HOST_DEVICE void drop_groups() const {
    const int size = problem_.experts / problem_.groups;
    for_own(problem_.groups, [&](int group) {
      uint32_t first = 0;
      uint32_t second = 0;
      for (int expert = group * size; expert < (group + 1) * size; ++expert) {
        second = larger(second, smaller(first, keys_[expert]));
        first = larger(first, keys_[expert]);
      }
      const bool sums = problem_.bias.present() && size > 1;
      group_keys_[group] =
          sums ? ordered_key(nan_as_lowest(value_of_key(first) + value_of_key(second))) : first;
    });
    for (int kept = 0; kept < problem_.top_groups; ++kept) take_best(group_keys_, problem_.groups);
    Lanes::synchronise();
    for_own(problem_.experts, [&](int expert) {
      if (group_keys_[expert / size] != 0) keys_[expert] = 0;
    });
  }

  const RouteProblem& problem_;
  uint32_t* keys_;
  uint32_t* scores_;
  uint32_t* group_keys_;
};

}  // namespace ridgeline
