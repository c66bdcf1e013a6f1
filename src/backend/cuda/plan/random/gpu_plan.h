// Chooses the grid with which a GPU samples random numbers, or sums such samples.
#pragma once

#include <algorithm>

#include "backend/cuda/plan/gpu.h"
#include "backend/options.h"
#include "problem/random/fixed_sum.h"

namespace ridgeline {

inline constexpr int kRandomThreads = 256;
inline constexpr int kSamplesPerThread = 4;  // A thread samples a group of this many values at a time.

// Returns the most groups that `length` consecutive samples can touch, wherever they start in the stream.
constexpr int64_t max_sample_groups(int64_t length) {
  return ceil_div(length + kSamplesPerThread - 1, kSamplesPerThread);
}

// When the samples are summed, each block leaves its partial sum in the workspace.
struct GpuRandomPlan {
  int blocks = 0;
  size_t workspace_bytes = 0;
};

inline GpuRandomPlan plan_gpu_random(int64_t groups, bool summed, const Gpu& gpu, const Options& options) {
  const int sm_limit = usable_sms(gpu, options.num_sms);
  const int most = sm_limit < gpu.sm_count ? sm_limit : (summed ? 8 : 16) * gpu.sm_count;
  const auto blocks = static_cast<int>(std::min<int64_t>(ceil_div(groups, kRandomThreads), most));
  return {blocks, summed ? blocks * sizeof(FixedSum) : 0};
}

inline GpuRandomPlan plan_gpu_random(const RandomProblem& problem, const Gpu& gpu, const Options& options) {
  return plan_gpu_random(max_sample_groups(problem.length) * problem.rows.outer * problem.rows.inner, false,
                         gpu, options);
}

inline GpuRandomPlan plan_gpu_random(const RandomSumProblem& problem, const Gpu& gpu,
                                     const Options& options) {
  return plan_gpu_random(max_sample_groups(problem.length), true, gpu, options);
}

}  // namespace ridgeline
