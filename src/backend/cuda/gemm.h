// Launches a planned GEMM on a GPU.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "problem/conv/problem.h"

namespace ridgeline::gpu {

void launch_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan,
                 std::byte* workspace);

// Launches a convolution as an implicit GEMM on tensor cores. The rows of A are `windows`.
void launch_implicit_gemm(const Queue& queue, const GemmProblem& problem, const Windows& windows,
                          const GpuGemmPlan& plan, std::byte* workspace);

}  // namespace ridgeline::gpu
