// Finishes attention from the sums and totals that tiles left in the workspace.
#pragma once

#include "cuda/attention/params.h"
#include "cuda/runtime/launch.h"

namespace ridgeline::gpu {

void launch_merge(const Queue& queue, const AttentionProblem& problem, const PartialResults& partial,
                  int sm_limit);

}  // namespace ridgeline::gpu
