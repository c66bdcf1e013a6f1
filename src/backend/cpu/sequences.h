// Range checks for paged attention. On the CPU, lengths and pages that are out of range raise an error before
// any result is written.
#pragma once

#include "problem/attention/problem.h"

namespace ridgeline::cpu {

// Checks only those entries of the page table that some query attends to.
void check_pages(const AttentionProblem& problem);

// Checks the entries that hold a range of one sequence's keys.
void check_pages(const Paging& paging, int table_row, int first_key, int end_key);

}  // namespace ridgeline::cpu
