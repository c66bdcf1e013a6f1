// Builds the Hopper GEMM's TMA load parameters and tensor maps for A and B.
#pragma once

#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/sm90/gemm/params.h"
#include "problem/conv/problem.h"

namespace ridgeline::gpu {

inline BatchAxes batch_axes(const Matrix& matrix) {
  return {matrix.batch_strides.outer != 0, matrix.batch_strides.inner != 0};
}

// Each of these encodes the tensor maps in its first argument, and returns the load parameters.

// For an A that is a plain matrix.
TmaLoadParams dense_a_load_params(OperandMaps& maps, const GemmProblem& problem, const GpuGemmPlan& plan);

// For a grouped GEMM's A, which has a tensor map for each box height, or none if its rows are gathered. This
// also sets up the grouped scheduler.
TmaLoadParams grouped_a_load_params(GroupLoadParams& load_params, const GemmProblem& problem,
                                    const GpuGemmPlan& plan);

// For an implicit GEMM's A, whose tensor maps describe the convolution's input in im2col mode.
TmaLoadParams im2col_a_load_params(DenseGemmParams& params, const Windows& windows, const GpuGemmPlan& plan);

// For B, with both halves of a gated weight.
TmaLoadParams b_load_params(OperandMaps& maps, const GemmProblem& problem, const GpuGemmPlan& plan,
                            const Gpu& gpu);

}  // namespace ridgeline::gpu
