// How a GPU shares out a sum of draws.
#pragma once

#include <algorithm>

#include "backend/cuda/plan/gpu.h"
#include "problem/random/fixed_sum.h"

namespace ridgeline {

inline constexpr int kRandomThreads = 256;
inline constexpr int kSamplesPerThread = 4;  // At a time.

// Wherever a run starts.
constexpr int64_t most_draw_groups(int64_t length) {
  return ceil_div(length + kSamplesPerThread - 1, kSamplesPerThread);
}

// The same grid serves a plain draw. Each block leaves its part of a sum in the workspace.
struct GpuRandomPlan {
  int blocks = 0;
  size_t workspace_bytes = 0;
};

inline GpuRandomPlan plan_gpu_random(int64_t groups, bool summed, const Gpu& gpu, int sm_limit) {
  const int most = sm_limit < gpu.sm_count ? sm_limit : (summed ? 8 : 64) * gpu.sm_count;
  const auto blocks = static_cast<int>(std::min<int64_t>(ceil_div(groups, kRandomThreads), most));
  return {blocks, summed ? blocks * sizeof(FixedSum) : 0};
}

inline GpuRandomPlan plan_gpu_random(const RandomProblem& problem, const Gpu& gpu, int sm_limit) {
  return plan_gpu_random(most_draw_groups(problem.length) * problem.runs.outer * problem.runs.inner, false,
                         gpu, sm_limit);
}

inline GpuRandomPlan plan_gpu_random(const RandomSumProblem& problem, const Gpu& gpu, int sm_limit) {
  return plan_gpu_random(most_draw_groups(problem.length), true, gpu, sm_limit);
}

}  // namespace ridgeline
