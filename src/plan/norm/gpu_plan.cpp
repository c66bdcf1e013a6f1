#include "plan/norm/gpu_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/arithmetic.h"
#include "core/moments.h"

namespace ridgeline {
namespace {

// The fewest that make whole runs, and more while a pixel's share is under a cache line. 0 if there is no
// way.
int strip_groups(const GroupNormProblem& problem) {
  constexpr int kLineBytes = 128;
  const int64_t fewest = kRunValues / std::gcd(problem.channels, int64_t{kRunValues});
  int chosen = 0;
  for (int64_t groups = fewest; groups <= kMostStripGroups; groups += fewest) {
    const int64_t channels = groups * problem.channels;
    if (problem.groups % groups != 0 || channels > int64_t{kGroupNormThreads} * kRunValues) continue;
    chosen = static_cast<int>(groups);
    if (channels * size_of(problem.x.dtype) >= kLineBytes) break;
  }
  return chosen;
}

}  // namespace

GpuRowNormPlan plan_gpu_norm(const RowNormProblem& problem, const Gpu& gpu, const Options& options) {
  const Dtype dtype = problem.x.dtype;
  const Dtype factors = problem.weight.present() && problem.weight.dtype != dtype ? Dtype::kFloat32 : dtype;
  const bool quantizes = problem.out_scales.present();
  const bool suits = problem.statistic != RowStatistic::kNone && problem.columns % kRunValues == 0 &&
                     problem.columns <= int64_t{kLargestRowTeam} * kHeldRuns * kRunValues &&
                     has_whole_runs(problem.x, dtype) && has_whole_runs(problem.residual, dtype) &&
                     has_whole_runs(problem.sum, dtype) && has_whole_runs(problem.weight, factors) &&
                     has_whole_runs(problem.bias, factors) &&
                     has_whole_runs(problem.out, quantizes ? Dtype::kFloat8E4m3 : dtype);
  GpuRowNormPlan plan{.sm_limit = usable_sms(gpu, options.num_sms)};
  if (!suits) return plan;
  // It follows the row's length alone, and so do the row's bits. Neighbouring lanes share a scale.
  const auto threads = static_cast<unsigned>(ceil_div(problem.columns, kHeldRuns * kRunValues));
  plan.team =
      std::max<int>(std::bit_ceil(threads), quantizes ? RowNormProblem::kScaleColumns / kRunValues : 4);
  return plan;
}

GpuGroupNormPlan plan_gpu_norm(const GroupNormProblem& problem, const Gpu& gpu, const Options& options) {
  constexpr int kBlocksPerSm = 2;
  constexpr int kMostSlices = 128;       // Every block reads the moments of all.
  constexpr int kRunsWorthALaunch = 16;  // A thread's.
  const Dtype dtype = problem.x.dtype;
  GpuGroupNormPlan plan{.sm_limit = usable_sms(gpu, options.num_sms)};
  if (const int groups = strip_groups(problem);
      groups > 0 && has_whole_runs(problem.x, dtype) && has_whole_runs(problem.out, dtype)) {
    plan.channels_last = true;
    plan.strip_groups = groups;
  }
  const int64_t strips =
      (options.batch_invariant ? 1 : problem.images) * (problem.groups / plan.strip_groups);
  const int64_t runs =
      problem.pixels * problem.channels * plan.strip_groups / (kRunValues * kGroupNormThreads);
  const int64_t slices =
      runs < kRunsWorthALaunch ? 1 : std::min(runs / 2, kBlocksPerSm * gpu.sm_count / strips);
  plan.slice_pixels =
      round_up(ceil_div(problem.pixels, std::clamp<int64_t>(slices, 1, kMostSlices)), kRunValues);
  plan.slices = static_cast<int>(ceil_div(problem.pixels, plan.slice_pixels));
  if (plan.slices > 1)
    plan.workspace_bytes = problem.images * problem.groups * plan.slices * sizeof(Moments<float>);
  return plan;
}

}  // namespace ridgeline
