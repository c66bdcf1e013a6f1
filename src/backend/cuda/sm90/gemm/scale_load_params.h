// Tells a scaled kernel where its operands' scales are.
#pragma once

#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/sm90/gemm/params.h"

namespace ridgeline::gpu {

void describe_scales(ScaledGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);
void describe_scales(SwappedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);

}  // namespace ridgeline::gpu
