// Launches the layer and RMS norm kernel for rows that fit in a warp.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/norm/gpu_plan.h"

namespace ridgeline::gpu {

void launch_short_rows(const Queue& queue, const RowNormProblem& problem, const GpuRowNormPlan& plan);

}  // namespace ridgeline::gpu
