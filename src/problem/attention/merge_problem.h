// Merges the results of attention over two disjoint sets of keys, by their log-sum-exps.
#pragma once

#include "core/matrix.h"
#include "core/softmax.h"

namespace ridgeline {

struct MergeProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  BatchIndex batch_sizes;
  Matrix parts[2];
  Matrix part_log_sum_exps[2];  // Each log-sum-exp is a matrix of one column.
  Matrix out;
  Matrix log_sum_exp;

  struct Shares {
    float of[2];
    float log_sum_exp;

    // A part with no share may hold anything.
    RL_HOST_DEVICE float merged(float first, float second) const {
      return (of[0] == 0 ? 0.0F : first * of[0]) + (of[1] == 0 ? 0.0F : second * of[1]);
    }
  };

  // A part with no keys has a log-sum-exp of -inf, or in FlashAttention of +inf.
  RL_HOST_DEVICE Shares shares_of(BatchIndex batch, int64_t row) const {
    float logs[2];
    for (int i = 0; i < 2; ++i) {
      logs[i] = part_log_sum_exps[i].load(batch, row, 0);
      if (logs[i] == INFINITY) logs[i] = kNoScore;
    }
    const float most = fmaxf(logs[0], logs[1]);
    const float weights[] = {expf(logs[0] - pivot_for(most)), expf(logs[1] - pivot_for(most))};
    const float sum = weights[0] + weights[1];
    if (sum == 0) return {{0, 0}, kNoScore};
    return {{weights[0] / sum, weights[1] / sum}, most + logf(sum)};
  }
};

template <class Visit>
void for_each_address(MergeProblem& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, parts, part_log_sum_exps, out, log_sum_exp] = problem;
  for (Matrix* matrix :
       {&parts[0], &parts[1], &part_log_sum_exps[0], &part_log_sum_exps[1], &out, &log_sum_exp})
    visit(matrix->data);
}

}  // namespace ridgeline
