// The CUDA-core GEMM, for everything that the tensor-core kernels do not take, such as true fp32, odd scale
// blocks and K = 0.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/gemm/problem.h"

namespace ridgeline::gpu {

void launch_fallback(const Queue& queue, const GemmProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
