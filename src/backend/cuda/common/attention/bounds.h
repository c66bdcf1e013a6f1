// Clamps cumulative lengths, as BoundsProblem defines it.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/attention/problem.h"

namespace ridgeline::gpu {

void launch_clamp_bounds(const Queue& queue, const BoundsProblem& problem);

}  // namespace ridgeline::gpu
