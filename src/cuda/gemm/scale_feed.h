// Tells a scaled kernel where its operands' scales are.
#pragma once

#include "cuda/gemm/params.h"
#include "plan/gemm/gpu_plan.h"

namespace ridgeline::gpu {

void describe_scales(ScaledGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);
void describe_scales(SwappedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);

}  // namespace ridgeline::gpu
