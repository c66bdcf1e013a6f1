#pragma once

#include "problem/gemm/groups.h"

namespace ridgeline::cpu {

// Throws for indices that for_each_segment would have to clamp or pass over.
void check_groups(const Groups& groups, int64_t m);

// Throws unless it is from `least` to `most`.
int64_t checked_index(std::string_view name, const Indices& indices, int64_t index, int64_t least,
                      int64_t most);

}  // namespace ridgeline::cpu
