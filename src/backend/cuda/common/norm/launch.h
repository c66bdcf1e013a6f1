#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/norm/gpu_plan.h"

namespace ridgeline::gpu {

void launch_row_norm(const Queue& queue, const RowNormProblem& problem, const GpuRowNormPlan& plan);
void launch_short_rows(const Queue& queue, const RowNormProblem& problem, const GpuRowNormPlan& plan);
void launch_group_norm(const Queue& queue, const GroupNormProblem& problem, const GpuGroupNormPlan& plan,
                       std::byte* workspace);

}  // namespace ridgeline::gpu
