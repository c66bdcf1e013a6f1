#pragma once

#include "cuda/runtime/launch.h"
#include "plan/mlp/gpu_plan.h"

namespace ridgeline::gpu {

void launch_mlp(const Queue& queue, const MlpProblem& problem, const GpuMlpPlan& plan);

}  // namespace ridgeline::gpu
