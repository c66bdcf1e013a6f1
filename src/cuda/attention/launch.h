// Launches planned attention.
#pragma once

#include "cuda/runtime/launch.h"
#include "plan/attention/gpu_plan.h"

namespace ridgeline::gpu {

void launch_attention(const Queue& queue, const AttentionProblem& problem, const GpuAttentionPlan& plan,
                      std::byte* workspace);

}  // namespace ridgeline::gpu
