// The CPU's group norm for channels-last images with narrow groups.
#pragma once

#include "problem/norm/problem.h"

namespace ridgeline::cpu {

// A channels-last group with fewer channels than this makes loops too short to vectorise.
inline constexpr int kWideGroup = 64;

// Normalises groups of fewer than kWideGroup channels, several groups at a time.
void group_norm_in_strips(const GroupNormProblem& problem, int threads);

}  // namespace ridgeline::cpu
