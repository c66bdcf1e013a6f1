// Running a planned product on a GPU.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"

namespace ridgeline::gpu {

void launch_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan,
                 std::byte* workspace);

// A dense product on tensor cores whose A is these windows, as backend/cuda/plan/conv/gpu_plan.h describes
// it.
void launch_implicit_gemm(const Queue& queue, const GemmProblem& problem, const Windows& windows,
                          const GpuGemmPlan& plan, std::byte* workspace);

}  // namespace ridgeline::gpu
