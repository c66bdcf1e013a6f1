#pragma once

#include "cuda/runtime/launch.h"
#include "plan/random/gpu_plan.h"

namespace ridgeline::gpu {

void launch_draw(const Queue& queue, const DrawProblem& problem, const GpuDrawPlan& plan);
void launch_drawn_sum(const Queue& queue, const DrawnSumProblem& problem, const GpuDrawPlan& plan,
                      std::byte* workspace);

}  // namespace ridgeline::gpu
