// Launches the convolution kernels that run on every GPU.
#pragma once

#include <array>

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/conv/patches.h"
#include "backend/cuda/plan/conv/unfolding.h"

namespace ridgeline::gpu {

void launch_filter_transform(const Queue& queue, const TransformProblem& problem, int sm_limit);

// The direct convolutions, and the im2col copy.
void launch_conv_fallback(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_depthwise(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_depthwise_vectorized(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_depthwise_wide(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_few_channels(const Queue& queue, const ConvProblem& problem, int sm_limit);
void launch_unfold(const Queue& queue, const std::array<Unfolding, 2>& copies, int sm_limit);

}  // namespace ridgeline::gpu
