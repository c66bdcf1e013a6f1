// The mixture of experts for a few tokens on Hopper, which takes two launches.
#pragma once

#include "backend/cuda/plan/gemm/strips.h"
#include "backend/plan.h"
#include "problem/moe/problem.h"

namespace ridgeline {

inline constexpr int kMostFewSlotsChoices = 16;

struct GpuFewSlotsPlan {
  size_t workspace_bytes = 0;  // For the hidden layer.
  // With FP8 weights: whether the second layer's are few enough to wait in L2 while the first layer runs.
  bool prefetches = false;
  StripPlan layers[2] = {};  // With 16-bit weights.
};

bool gpu_fuses(const FewSlotsProblem& problem, const Gpu& gpu, const Options& options);
GpuFewSlotsPlan plan_gpu_few_slots(const FewSlotsProblem& problem, const Gpu& gpu, const Options& options);

}  // namespace ridgeline
