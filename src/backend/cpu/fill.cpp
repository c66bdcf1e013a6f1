// The CPU kernel that sets every element of an array to one value.
#include <algorithm>

#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"
#include "problem/fill/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 19;

template <class Bits>
void fill_elements(const FillProblem& problem, int64_t begin, int64_t end) {
  const auto bits = static_cast<Bits>(problem.bits);
  while (begin < end) {
    const int64_t offset = begin % problem.row_length;
    const int64_t count = std::min(end - begin, problem.row_length - offset);
    std::byte* row = problem.row_address(begin / problem.row_length);
    for (int64_t i = offset; i < offset + count; ++i) write_at(row + i * sizeof(Bits), bits);
    begin += count;
  }
}

void fill(const FillProblem& problem, const Context& context) {
  const int64_t total = problem.row_count() * problem.row_length;
  const auto fill_range = size_of(problem.dtype) == 2 ? fill_elements<uint16_t> : fill_elements<uint32_t>;
  parallel_for(ceil_div(total, kElementsPerTask), context.threads, [&](int64_t task) {
    fill_range(problem, task * kElementsPerTask, std::min(total, (task + 1) * kElementsPerTask));
  });
}

const Registration<FillProblem> kFill({fill});

}  // namespace
}  // namespace ridgeline::cpu
