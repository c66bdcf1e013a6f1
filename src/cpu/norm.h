#pragma once

#include "plan/norm/problem.h"

namespace ridgeline::cpu {

void row_norm(const RowNormProblem& problem, int threads);
void group_norm(const GroupNormProblem& problem, int threads);

}  // namespace ridgeline::cpu
