// Launches the kernel that quantises 16-bit rows to E4M3, with one scale for each.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/quantize/gpu_plan.h"

namespace ridgeline::gpu {

void launch_quantize_rows(const Queue& queue, const QuantizeProblem& problem, const GpuQuantizePlan& plan);

}  // namespace ridgeline::gpu
