// Builds the parameters with which scaled and swapped tiles load their operands' scales.
#pragma once

#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/sm90/gemm/params.h"

namespace ridgeline::gpu {

void describe_scales(ScaledGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);
void describe_scales(SwappedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);
void describe_scales(MixedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan);

}  // namespace ridgeline::gpu
