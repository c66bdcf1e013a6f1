// Launches the dequantisation kernel, which the GEMM also uses to stage operands.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/quantize/problem.h"

namespace ridgeline::gpu {

void launch_dequantize(const Queue& queue, const DequantizeProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
