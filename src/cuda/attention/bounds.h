// Clamps cumulative lengths, as BoundsProblem defines it.
#pragma once

#include "cuda/runtime/launch.h"
#include "plan/attention/problem.h"

namespace ridgeline::gpu {

void launch_clamp_bounds(const Queue& queue, const BoundsProblem& problem);

}  // namespace ridgeline::gpu
