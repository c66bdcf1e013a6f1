// Checks attention's cu_seqlens, KV lengths and page tables.
#include "backend/cpu/sequences.h"

#include "backend/cpu/groups.h"
#include "backend/cpu/registry.h"
#include "core/error.h"

namespace ridgeline::cpu {
namespace {

void check_and_copy_bounds(const BoundsProblem& problem, const Context& /*context*/) {
  for (const BoundsProblem::Side* side : {&problem.queries, &problem.keys}) {
    if (!side->given.present()) continue;
    const std::string_view name = side == &problem.queries ? "cu_seqlens_q" : "cu_seqlens_k";
    side->starts.set(0, 0);
    for (int index = 0; index < problem.count; ++index)
      side->starts.set(index + 1, checked_index(name, side->given, index, side->starts[index], side->rows));
    side->starts.set(problem.count + 1, side->rows);
  }
}

const Registration<BoundsProblem> kBounds({check_and_copy_bounds});

}  // namespace

void check_pages(const AttentionProblem& problem) {
  const Paging& paging = problem.paging;
  const int outside = problem.packed() ? 1 : 0;
  for (int index = outside; index < problem.sequences - outside; ++index) {
    const Sequence sequence = problem.sequence(index);
    checked_index("kv_lengths", paging.lengths, sequence.table_row, 0, problem.keys);
    if (sequence.queries == 0 || sequence.keys == 0) continue;
    const int first_key = larger(sequence.keys - sequence.queries - problem.left, 0);
    check_pages(paging, sequence.table_row, first_key, sequence.keys);
  }
}

void check_pages(const Paging& paging, int table_row, int first_key, int end_key) {
  for (int entry = first_key >> paging.page_shift; entry <= (end_key - 1) >> paging.page_shift; ++entry) {
    if (const int64_t page = paging.table.at(table_row, entry); page < 0 || page >= paging.page_count) {
      fail(Failure::kInvalidValue, "page_table[", table_row, ", ", entry, "] is ", page,
           ", but must be from 0 to ", paging.page_count - 1);
    }
  }
}

}  // namespace ridgeline::cpu
