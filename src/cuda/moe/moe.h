#pragma once

#include "cuda/runtime/launch.h"
#include "plan/moe/problem.h"

namespace ridgeline::gpu {

void launch_route(const Queue& queue, const RouteProblem& problem, int sm_limit);
void launch_combine(const Queue& queue, const CombineProblem& problem, int sm_limit);
void launch_narrow(const Queue& queue, const NarrowProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
