// The pass over a mask that comes before attention's main kernel.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline::gpu {

// Writes the summaries that the plan asks for into the workspace, clears the word that asks for a repair, and
// points `params` at both.
void launch_summarise_mask(const Queue& queue, AttentionParams& params, const GpuAttentionPlan& plan,
                           std::byte* workspace);

}  // namespace ridgeline::gpu
