// On the CPU, lengths and pages that are out of range raise, before any result is written.
#pragma once

#include "problem/attention/problem.h"

namespace ridgeline::cpu {

// Only the entries of the table that a query reaches count.
void check_pages(const AttentionProblem& problem);

}  // namespace ridgeline::cpu
