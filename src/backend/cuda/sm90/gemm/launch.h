// Launches the Hopper GEMM on operands that need no more staging.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "problem/conv/problem.h"

namespace ridgeline::gpu {

void launch_hopper_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan);

// The rows of A are a convolution's windows, which TMA loads in im2col mode.
void launch_hopper_implicit_gemm(const Queue& queue, const GemmProblem& problem, const Windows& windows,
                                 const GpuGemmPlan& plan);

}  // namespace ridgeline::gpu
