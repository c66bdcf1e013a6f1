// The CPU kernel for rotary position embedding.
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "core/error.h"
#include "problem/rope/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int64_t kHeadsPerTask = 256;

void check_pages(const Paging& paging, int64_t sequence, int capacity) {
  const int64_t length = paging.lengths[sequence];
  if (length < 0 || length > capacity)
    fail(Failure::kInvalidValue, "kv_lengths[", sequence, "] is ", length, ", but must be 0 to ", capacity);
  if (length == 0) return;
  const int64_t entry = (length - 1) >> paging.page_shift;
  if (const int64_t page = paging.table.at(sequence, entry); page < 0 || page >= paging.page_count)
    fail(Failure::kInvalidValue, "page_table[", sequence, ", ", entry, "] is ", page, ", but the cache has ",
         paging.page_count, " pages");
}

void check_indices(const RopeProblem& problem) {
  for (int64_t token = 0; token < problem.tokens; ++token) {
    if (const Indices& at = problem.positions;
        at.present() && (at[token] < 0 || at[token] >= problem.table_length))
      fail(Failure::kInvalidValue, "positions[", token, "] is ", at[token], ", but cos has ",
           problem.table_length, " rows");
    if (const Indices& at = problem.slots;
        at.present() && (at[token] < -1 || at[token] >= problem.slot_count))
      fail(Failure::kInvalidValue, "slots[", token, "] is ", at[token],
           ", but must be -1 or one of the cache's ", problem.slot_count);
    if (problem.paging.present()) check_pages(problem.paging, token, problem.capacity);
  }
}

void turn(const Head& head, const Rotation& rotation) {
  using Unit = HeadUnit<StridedQuads, StridedQuads>;
  if (!head.out.present()) return;
  float squares = 0;
  for (int column = 0; head.norm.present() && column < head.columns; ++column) {
    const float value = head.x.load({}, 0, column);
    squares += value * value;
  }
  for (int unit = 0; unit < head.units(); ++unit) Unit(head, rotation, unit).write(head, rotation, squares);
}

void rope(const RopeProblem& problem, const Context& context) {
  check_indices(problem);
  const int64_t heads = problem.tokens * problem.heads();
  parallel_for(ceil_div(heads, kHeadsPerTask), context.threads, [&](int64_t task) {
    for (int64_t index = task * kHeadsPerTask; index < smaller(heads, (task + 1) * kHeadsPerTask); ++index)
      turn(problem.head(index / problem.heads(), static_cast<int>(index % problem.heads())),
           problem.rotation);
  });
}

const Registration<RopeProblem> kRope({rope});

}  // namespace
}  // namespace ridgeline::cpu
