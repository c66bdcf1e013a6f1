// Chooses how a GPU runs a product.
#pragma once

#include <vector>

#include "plan/backend.h"
#include "plan/gemm/hopper_config.h"

namespace ridgeline {

struct GpuGemmPlan {
  bool tensor_cores = false;  // Otherwise the fallback kernel, which reads only shape.sm_limit.
  // Operands that are first copied into the workspace, in the order a, b, b_up.
  bool repack_a = false;
  bool repack_b = false;
  bool tma_store = false;  // The result, and any residual, move through TMA.
  HopperShape shape;
  HopperConfig config;
  size_t workspace_bytes = 0;
};

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_gemm_kernels(const GemmProblem& problem, const Gpu& gpu,
                                             const Options& options);

}  // namespace ridgeline
