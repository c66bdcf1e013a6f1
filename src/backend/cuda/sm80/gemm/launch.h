// Launches the portable (mma.sync) GEMM and its split-K reduction.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "problem/conv/problem.h"

namespace ridgeline::gpu::portable {

// The operands must need no more staging. If there are `windows`, they are the rows of A, as in an implicit
// GEMM.
void launch_gemm(const Queue& queue, const GemmProblem& problem, const Windows* windows,
                 const GpuGemmPlan& plan, std::byte* workspace);

void launch_add_splits(const Queue& queue, const GemmProblem& problem, const Matrix& partial_sums, int splits,
                       int sm_limit);

}  // namespace ridgeline::gpu::portable
