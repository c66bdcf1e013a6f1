// Running a planned product on a GPU.
#pragma once

#include "cuda/runtime/launch.h"
#include "plan/gemm/gpu_plan.h"

namespace ridgeline::gpu {

void launch_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan,
                 std::byte* workspace);

}  // namespace ridgeline::gpu
