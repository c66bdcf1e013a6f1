#pragma once

#include "cuda/runtime/launch.h"
#include "plan/sum/problem.h"

namespace ridgeline::gpu {

void launch_sum(const Queue& queue, const SumProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
