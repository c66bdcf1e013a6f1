// Launches the Winograd convolution on Hopper.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/conv/hopper_winograd.h"

namespace ridgeline::gpu {

void launch_winograd(const Queue& queue, const ConvProblem& problem, const paired::Staged& staged,
                     const paired::Config& config);

}  // namespace ridgeline::gpu
