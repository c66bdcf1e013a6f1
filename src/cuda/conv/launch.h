#pragma once

#include "cuda/runtime/launch.h"
#include "plan/conv/gpu_plan.h"

namespace ridgeline::gpu {

void launch_conv(const Queue& queue, const ConvProblem& problem, const GpuConvPlan& plan,
                 std::byte* workspace);

// Its steps.
void launch_conv_fallback(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_depthwise(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_unfold(const Queue& queue, const std::array<Unfolding, 2>& copies, int sm_limit);

}  // namespace ridgeline::gpu
