// Finishes split-KV attention from the accumulators, row maxes and row sums in the workspace.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/runtime/launch.h"

namespace ridgeline::gpu {

void launch_merge(const Queue& queue, const AttentionProblem& problem, const AttentionTiling& tiling,
                  const PartialResults& partial, int sm_limit);

}  // namespace ridgeline::gpu
