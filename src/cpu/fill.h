#pragma once

#include "plan/fill/problem.h"

namespace ridgeline::cpu {

void fill(const FillProblem& problem, int threads);

}  // namespace ridgeline::cpu
