// Range checks on a grouped GEMM's indices. On the CPU, a bad index raises an error.
#pragma once

#include "problem/gemm/groups.h"

namespace ridgeline::cpu {

// Throws for indices that for_each_segment would have to clamp or pass over.
void check_groups(const Groups& groups, int64_t m);

// Returns indices[index], or throws unless that is from `low` to `high`.
int64_t checked_index(std::string_view name, const Indices& indices, int64_t index, int64_t low,
                      int64_t high);

}  // namespace ridgeline::cpu
