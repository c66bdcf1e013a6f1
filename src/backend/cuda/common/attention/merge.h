// Finishes attention from the sums and totals that tiles left in the workspace.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/runtime/launch.h"

namespace ridgeline::gpu {

void launch_merge(const Queue& queue, const AttentionProblem& problem, const PartialResults& partial,
                  int sm_limit);

}  // namespace ridgeline::gpu
