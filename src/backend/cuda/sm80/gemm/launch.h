#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"

namespace ridgeline::gpu::portable {

// On operands that need no more staging. If there are `windows`, they stand in for A.
void launch_gemm(const Queue& queue, const GemmProblem& problem, const Windows* windows,
                 const GpuGemmPlan& plan, std::byte* workspace);

void launch_add_splits(const Queue& queue, const GemmProblem& problem, const Matrix& partial_sums, int splits,
                       int sm_limit);

}  // namespace ridgeline::gpu::portable
