// Launches the rotation of long sequences.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/rope/problem.h"

namespace ridgeline::gpu {

// The problem must pass has_bundles.
void launch_rope_bundles(const Queue& queue, const RopeProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
