// Chooses how a GPU runs a GEMM.
#pragma once

#include <vector>

#include "backend/cuda/plan/gemm/hopper_config.h"
#include "backend/cuda/plan/gemm/portable_config.h"
#include "backend/plan.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

struct GpuGemmPlan {
  bool tensor_cores = false;  // If false, the fallback kernel runs, and reads only shape.sm_limit.
  // The workspace holds the staged copies of b's scales, a, b and b_up, in that order. After them come either
  // A's gathered rows or split-K partial sums.
  bool stages_scales = false;
  Staging a_staging = Staging::kInPlace;
  Staging b_staging = Staging::kInPlace;
  bool tma_store = false;  // The result, and any residual, move through TMA.
  GemmShape shape;
  HopperConfig config;
  std::optional<PortableConfig> portable;  // Stands in for `config` on other GPUs than Hopper.
  size_t workspace_bytes = 0;
};

inline StagedShape staged_b_shape(const GemmProblem& problem, const GemmShape& shape) {
  return {problem.n, problem.k, problem.batch_sizes, shape.dtype, shape.family == Family::kDense};
}

// A group starts at any row, so its rows must not lie along the axis that TMA takes in 16-byte units.
inline StagedShape staged_a_shape(const GemmProblem& problem, const GpuGemmPlan& plan) {
  const GemmShape& shape = plan.shape;
  return {problem.a_rows(), problem.k, problem.batch_sizes, shape.dtype,
          shape.family == Family::kDense && !shape.grouped() && !plan.portable};
}

inline Repacked ordered_rows_layout(const GemmProblem& problem, const GemmShape& shape) {
  return repacked_layout({.dtype = shape.dtype}, problem.m, problem.k, problem.batch_sizes);
}

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options);

// Every way to run the GEMM on tensor cores, the planned one first.
std::vector<GpuGemmPlan> gpu_gemm_plans(const GemmProblem& problem, const Gpu& gpu, const Options& options);

// Whether a problem with `out_scales` can run, and faster than a GEMM into fp32 followed by a quantising
// pass.
bool gpu_gemm_quantizes_result(const GemmProblem& problem, const Gpu& gpu, const Options& options);

// Whether the planned kernel applies the epilogue's scale.
bool applies_scale(const GpuGemmPlan& plan, const Epilogue& epilogue);
bool gpu_fuses(const GemmProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_gemm_kernels(const GemmProblem& problem, const Gpu& gpu,
                                             const Options& options);

}  // namespace ridgeline
