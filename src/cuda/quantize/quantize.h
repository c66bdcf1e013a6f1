#pragma once

#include "cuda/runtime/launch.h"
#include "plan/quantize/gpu_plan.h"

namespace ridgeline::gpu {

void launch_quantize(const Queue& queue, const QuantizeProblem& problem, const GpuQuantizePlan& plan,
                     std::byte* workspace);

}  // namespace ridgeline::gpu
