#pragma once

#include "plan/moe/problem.h"

namespace ridgeline::cpu {

// Throws, before it writes anything, if an id is neither an expert's nor -1.
void route(const RouteProblem& problem);

void combine(const CombineProblem& problem, int threads);
void narrow(const NarrowProblem& problem);

}  // namespace ridgeline::cpu
