#pragma once

#include "problem/norm/problem.h"

namespace ridgeline::cpu {

// A channels-last group with fewer channels makes loops too short to vectorise.
inline constexpr int kWideGroup = 64;

// For groups narrower than kWideGroup.
void group_norm_in_strips(const GroupNormProblem& problem, int threads);

}  // namespace ridgeline::cpu
