// Launches the kernels that stream strips of a weight.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/few_rows.h"
#include "backend/cuda/plan/moe/gpu_plan.h"

namespace ridgeline::gpu {

// The problem's norm may be absent.
void launch_few_rows(const Queue& queue, const NormalizedGemmProblem& problem, const StripPlan& plan);

void launch_plain_experts(const Queue& queue, const FewSlotsProblem& problem, const GpuFewSlotsPlan& plan,
                          std::byte* workspace);

}  // namespace ridgeline::gpu
