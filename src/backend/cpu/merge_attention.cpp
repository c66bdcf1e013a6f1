// The CPU kernel that merges two results of attention.
#include <algorithm>

#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"
#include "problem/attention/merge_problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int64_t kValuesPerTask = 1 << 16;
constexpr int kColumnsAtOnce = 256;

void merge_row(const MergeProblem& problem, BatchIndex batch, int64_t row) {
  const MergeProblem::Shares shares = problem.shares_of(batch, row);
  problem.log_sum_exp.store(batch, row, 0, shares.log_sum_exp);
  float values[2][kColumnsAtOnce];
  for (int64_t column = 0; column < problem.columns; column += kColumnsAtOnce) {
    const Block block{batch, row, column, 1,
                      static_cast<int>(std::min<int64_t>(kColumnsAtOnce, problem.columns - column))};
    for (int part = 0; part < 2; ++part) pack_rows(problem.parts[part], block, values[part], 0);
    for (int i = 0; i < block.columns; ++i) values[0][i] = shares.merged(values[0][i], values[1][i]);
    store_row(problem.out, block, values[0]);
  }
}

void merge(const MergeProblem& problem, const Context& context) {
  const int64_t rows = problem.batch_sizes.outer * problem.batch_sizes.inner * problem.rows;
  const int64_t rows_per_task = ceil_div(kValuesPerTask, problem.columns);
  parallel_for(ceil_div(rows, rows_per_task), context.threads, [&](int64_t task) {
    for (int64_t row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row)
      merge_row(problem, problem.batch_sizes.at(row / problem.rows), row % problem.rows);
  });
}

const Registration<MergeProblem> kMerge({merge});

}  // namespace
}  // namespace ridgeline::cpu
