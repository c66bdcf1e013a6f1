// Chooses how a GPU runs a convolution.
#pragma once

#include "plan/conv/problem.h"
#include "plan/gemm/gpu_plan.h"

namespace ridgeline {

enum class ConvRoute : uint8_t {
  kFallback,
  kDepthwise,
  kImplicit,  // A product on tensor cores, whose loader has TMA cut the windows out of the images.
  kUnfolded,  // The same, after a pass that writes each window out as a row.
};

struct GpuConvPlan {
  ConvRoute route = ConvRoute::kFallback;
  GpuGemmPlan gemm;  // The first two routes read only its shape.sm_limit.
  size_t workspace_bytes = 0;
};

// A copy of windows into dense rows, as [window][group][pitch]. All that is not a tap's channel becomes zero.
struct Unfolding {
  Windows source{};
  int64_t tap_pitch = 0;
  int64_t pitch = 0;  // 0 if there is nothing to copy.
  std::byte* destination = nullptr;

  int64_t elements() const { return source.count() * source.groups * pitch; }
  size_t bytes() const {
    return round_up(static_cast<size_t>(elements() * size_of(source.x.dtype)), kWorkspaceAlignment);
  }
};

// A route through the tensor cores. The product's outer batch index is the group, and its inner one the
// image, unless all images make one matrix.
struct ConvAsProduct {
  std::array<Unfolding, 2> copies;  // Of x, and of the weight.
  Windows windows;                  // What an implicit product reads in place of its A.
  GemmProblem product;
};

inline constexpr int kMostRunTaps = 81;

// Whether a depthwise kernel's thread can take a run of channels.
bool has_runs_of_channels(const ConvProblem& problem);

ConvAsProduct as_product(const ConvProblem& problem, ConvRoute route, std::byte* workspace);

GpuConvPlan plan_gpu_conv(const ConvProblem& problem, const Gpu& gpu, const Options& options);

std::vector<KernelEstimate> gpu_conv_kernels(const ConvProblem& problem, const Gpu& gpu,
                                             const Options& options);

}  // namespace ridgeline
