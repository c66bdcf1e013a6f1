#pragma once

#include "cuda/runtime/launch.h"
#include "plan/quantize/problem.h"

namespace ridgeline::gpu {

void launch_dequantize(const Queue& queue, const DequantizeProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
