#pragma once

#include "plan/gemm/groups.h"

namespace ridgeline::cpu {

// Throws for indices that for_each_segment would have to clamp or pass over.
void check_groups(const Groups& groups, int64_t m);

}  // namespace ridgeline::cpu
