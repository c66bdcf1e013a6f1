// The indexer's logits on Hopper's FP8 tensor cores.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/indexer/gpu_plan.h"

namespace ridgeline::gpu {

void launch_hopper_indexer(const Queue& queue, const IndexerProblem& problem, const GpuIndexerPlan& plan);

}  // namespace ridgeline::gpu
