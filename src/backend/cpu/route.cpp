// The CPU kernel that chooses experts.
#include <vector>

#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "problem/moe/route_problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int64_t kTokensPerTask = 64;

struct OneLane {
  static constexpr int kCount = 1;
  static int index() { return 0; }
  static void synchronise() {}
  static float sum(float value) { return value; }
  static uint32_t maximum(uint32_t value) { return value; }
  static void load_row(const Matrix& matrix, int64_t row, int count, uint32_t* bits) {
    for (int column = 0; column < count; ++column)
      bits[column] = same_bits<uint32_t>(matrix.load({}, row, column));
  }
};

void route(const RouteProblem& problem, const Context& context) {
  parallel_for(ceil_div(problem.tokens, kTokensPerTask), context.threads, [&](int64_t task) {
    std::vector<uint32_t> scratch(problem.scratch_words());
    for (int64_t token = task * kTokensPerTask; token < smaller(problem.tokens, (task + 1) * kTokensPerTask);
         ++token)
      Router<OneLane>(problem, scratch.data()).route(token);
  });
}

const Registration<RouteProblem> kRoute({route});

}  // namespace
}  // namespace ridgeline::cpu
