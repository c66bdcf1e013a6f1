// The product for everything that the tensor cores do not take: true fp32, odd blocks of scales, other GPUs,
// groups, and K = 0.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/gemm/problem.h"

namespace ridgeline::gpu {

void launch_fallback(const Queue& queue, const GemmProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
