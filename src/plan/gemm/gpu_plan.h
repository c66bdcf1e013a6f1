// Chooses how a GPU runs a product.
#pragma once

#include <vector>

#include "plan/backend.h"
#include "plan/gemm/hopper_config.h"
#include "plan/gemm/staging.h"

namespace ridgeline {

struct GpuGemmPlan {
  bool tensor_cores = false;  // Otherwise the fallback kernel, which reads only shape.sm_limit.
  // Copies lie in the workspace in the order a, b, b_up.
  Staging a_staging = Staging::kInPlace;
  Staging b_staging = Staging::kInPlace;
  bool tma_store = false;  // The result, and any residual, move through TMA.
  HopperShape shape;
  HopperConfig config;
  size_t workspace_bytes = 0;
};

inline StagedShape staged_shape(const HopperShape& shape, int64_t rows) {
  return {rows, shape.k, {shape.batch_outer, shape.batch_inner}, shape.dtype, shape.family == Family::kDense};
}

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options);

// Every way to run the product on tensor cores, the planned one first.
std::vector<GpuGemmPlan> gpu_gemm_plans(const GemmProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_gemm_kernels(const GemmProblem& problem, const Gpu& gpu,
                                             const Options& options);

}  // namespace ridgeline
