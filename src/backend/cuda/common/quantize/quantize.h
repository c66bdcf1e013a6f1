#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/quantize/gpu_plan.h"

namespace ridgeline::gpu {

void launch_quantize(const Queue& queue, const QuantizeProblem& problem, const GpuQuantizePlan& plan,
                     std::byte* workspace);

}  // namespace ridgeline::gpu
