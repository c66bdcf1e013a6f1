// Predicts how long attention takes on Hopper, with its operands cold in device memory.
#pragma once

#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline {

double estimate_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan, const Gpu& gpu);

}  // namespace ridgeline
