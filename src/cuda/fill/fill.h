#pragma once

#include "cuda/runtime/launch.h"
#include "plan/fill/problem.h"

namespace ridgeline::gpu {

void launch_fill(const Queue& queue, const FillProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
