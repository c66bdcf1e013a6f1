// One new token of each sequence: its rotation, the write to the cache, and its attention. A back end is
// given this problem only if its `fuses` has accepted it.
#pragma once

#include "problem/attention/problem.h"
#include "problem/rope/problem.h"

namespace ridgeline {

struct DecodeProblem {
  RopeProblem rope;  // The rotated q is not stored.
  AttentionProblem attention;
  bool cache_is_pdl_safe = false;  // The page table and the lengths then are too.
};

template <class Visit>
void for_each_address(DecodeProblem& problem, Visit&& visit) {
  auto& [rope, attention, cache_is_pdl_safe] = problem;
  for_each_address(rope, visit);
  for_each_address(attention, visit);
}

}  // namespace ridgeline
