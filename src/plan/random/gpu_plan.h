// How a GPU shares out a sum of draws.
#pragma once

#include <algorithm>

#include "plan/gpu.h"
#include "plan/random/fixed_sum.h"

namespace ridgeline {

inline constexpr int kDrawThreads = 256;
inline constexpr int kDrawsPerThread = 4;  // At a time.

// Wherever a run starts.
constexpr int64_t most_draw_groups(int64_t length) {
  return ceil_div(length + kDrawsPerThread - 1, kDrawsPerThread);
}

// The same grid serves a plain draw. Each block leaves its part of a sum in the workspace.
struct GpuDrawPlan {
  int blocks = 0;
  size_t workspace_bytes = 0;
};

inline GpuDrawPlan plan_gpu_draws(int64_t groups, bool summed, const Gpu& gpu, int sm_limit) {
  const int most = sm_limit < gpu.sm_count ? sm_limit : (summed ? 8 : 64) * gpu.sm_count;
  const auto blocks = static_cast<int>(std::min<int64_t>(ceil_div(groups, kDrawThreads), most));
  return {blocks, summed ? blocks * sizeof(FixedSum) : 0};
}

inline GpuDrawPlan plan_gpu_draws(const DrawProblem& problem, const Gpu& gpu, int sm_limit) {
  return plan_gpu_draws(most_draw_groups(problem.length) * problem.runs.outer * problem.runs.inner, false,
                        gpu, sm_limit);
}

inline GpuDrawPlan plan_gpu_draws(const DrawnSumProblem& problem, const Gpu& gpu, int sm_limit) {
  return plan_gpu_draws(most_draw_groups(problem.length), true, gpu, sm_limit);
}

}  // namespace ridgeline
