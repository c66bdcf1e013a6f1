// Chooses how a GPU runs a convolution.
#pragma once

#include "backend/cuda/plan/conv/hopper_winograd.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"

namespace ridgeline {

enum class ConvRoute : uint8_t {
  kFallback,
  kDepthwise,
  kFewChannels,
  kWinograd,
  kImplicit,  // A product on tensor cores, whose loader has TMA cut the windows out of the images.
  kUnfolded,  // The same, after a pass that writes each window out as a row.
};

struct GpuConvPlan {
  ConvRoute route = ConvRoute::kFallback;
  GpuGemmPlan gemm;  // Routes that are not products read only its shape.sm_limit.
  paired::Config winograd;
  size_t workspace_bytes = 0;
};

inline constexpr int kMostRunTaps = 169;

// Whether a depthwise kernel's thread can take a run of channels.
bool has_channel_vectors(const ConvProblem& problem);

GpuConvPlan plan_gpu_conv(const ConvProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_conv_kernels(const ConvProblem& problem, const Gpu& gpu,
                                             const Options& options);

}  // namespace ridgeline
