// The CPU kernels for a mixture-of-experts layer, other than its GEMMs: routing, combining and the cast to
// FP8.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "problem/moe/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int kColumnsAtOnce = 1024;
constexpr int64_t kValuesPerThread = 1 << 16;

// Calls visit(token, choice) for each slot.
template <class Visit>
void for_each_slot(const Routing& routing, Visit&& visit) {
  for (int64_t token = 0; token < routing.tokens; ++token) {
    for (int64_t choice = 0; choice < routing.top_k; ++choice) visit(token, choice);
  }
}

void combine_chunk(const CombineProblem& problem, const Block& chunk) {
  const Routing& routing = problem.routing;
  const int64_t token = chunk.first_row;
  std::array<float, kColumnsAtOnce> acc{};
  const auto add = [&](const Matrix& matrix, int64_t row, float weight) {
    std::array<float, kColumnsAtOnce> terms;
    pack_rows(matrix, {{}, row, chunk.first_column, 1, chunk.columns}, terms.data(), 0);
    for (int i = 0; i < chunk.columns; ++i) acc[i] += weight * terms[i];
  };
  for (int64_t choice = 0; choice < routing.top_k; ++choice) {
    if (routing.expert_of(token, choice) == Routing::kElsewhere) continue;
    add(problem.rows, routing.row_of(token, choice), problem.weights.load({}, token, choice));
  }
  if (problem.residual.present()) add(problem.residual, token, 1);
  store_row(problem.out, chunk, acc.data());
}

void sort_slots(const SortSlotsProblem& problem, const Context& /*context*/) {
  const Routing& routing = problem.routing;
  std::vector<int64_t> next_row(routing.experts + 1);
  for_each_slot(routing, [&](int64_t token, int64_t choice) {
    if (const int64_t id = routing.ids.at(token, choice); id < -1 || id >= routing.all_experts) {
      fail(Failure::kInvalidValue, "expert_ids[", token, ", ", choice, "] is ", id,
           ", but must be from -1 to ", routing.all_experts - 1);
    }
    if (const int64_t expert = routing.expert_of(token, choice); expert != Routing::kElsewhere)
      ++next_row[expert + 1];
  });
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());
  for (int64_t expert = 0; expert <= routing.experts; ++expert) problem.offsets.set(expert, next_row[expert]);
  for_each_slot(routing, [&](int64_t token, int64_t choice) {
    const int64_t expert = routing.expert_of(token, choice);
    if (expert == Routing::kElsewhere) return;
    routing.positions.set(token * routing.top_k + choice, next_row[expert]);
    problem.sources.set(next_row[expert]++, token);
  });
}

void combine(const CombineProblem& problem, const Context& context) {
  const int64_t chunks = ceil_div(problem.columns, kColumnsAtOnce);
  const int64_t values = (problem.routing.slots() + problem.routing.tokens) * problem.columns;
  const int threads = static_cast<int>(std::clamp<int64_t>(values / kValuesPerThread, 1, context.threads));
  parallel_for(problem.routing.tokens * chunks, threads, [&](int64_t task) {
    const int64_t column = task % chunks * kColumnsAtOnce;
    combine_chunk(problem, {{},
                            task / chunks,
                            column,
                            1,
                            static_cast<int>(std::min<int64_t>(kColumnsAtOnce, problem.columns - column))});
  });
}

void narrow(const NarrowProblem& problem, const Context& /*context*/) {
  for (int64_t index = 0; index < problem.count; ++index) problem.narrow(index);
}

const Registration<SortSlotsProblem> kSortSlots({sort_slots});
const Registration<CombineProblem> kCombine({combine});
const Registration<NarrowProblem> kNarrow({narrow});

}  // namespace
}  // namespace ridgeline::cpu
