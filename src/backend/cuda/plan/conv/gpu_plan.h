// Chooses how a GPU runs a convolution.
#pragma once

#include "backend/cuda/plan/conv/hopper_winograd.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"

namespace ridgeline {

enum class ConvRoute : uint8_t {
  kFallback,
  kDepthwise,
  kWideDepthwise,  // For 5x5 and 7x7 filters.
  kFewChannels,
  kWinograd,
  kImplicit,  // An implicit GEMM on tensor cores, whose loader uses TMA's im2col mode.
  kUnfolded,  // A GEMM on tensor cores, after an explicit im2col pass.
};

struct GpuConvPlan {
  ConvRoute route = ConvRoute::kFallback;
  GpuGemmPlan gemm;  // Routes that are not GEMMs read only its shape.sm_limit.
  paired::Config winograd;
  size_t workspace_bytes = 0;
};

// Whether the vectorised depthwise kernel, whose threads each take a vector of channels, can run the problem.
bool has_channel_vectors(const ConvProblem& problem);

GpuConvPlan plan_gpu_conv(const ConvProblem& problem, const Gpu& gpu, const Options& options);

// Whether the planned route applies the epilogue's scale.
bool gpu_fuses(const ConvProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_conv_kernels(const ConvProblem& problem, const Gpu& gpu,
                                             const Options& options);

}  // namespace ridgeline
