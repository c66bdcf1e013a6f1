#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/random/gpu_plan.h"

namespace ridgeline::gpu {

void launch_random(const Queue& queue, const RandomProblem& problem, const GpuRandomPlan& plan);
void launch_random_sum(const Queue& queue, const RandomSumProblem& problem, const GpuRandomPlan& plan,
                       std::byte* workspace);

}  // namespace ridgeline::gpu
