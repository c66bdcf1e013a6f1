// Chooses the kernel, the team size and the slices of a norm on a GPU.
#include "backend/cuda/plan/norm/gpu_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "core/arithmetic.h"
#include "core/moments.h"

namespace ridgeline {
namespace {

constexpr int kLineBytes = 128;
constexpr int kVectorsWorthALaunch = 16;  // A second launch pays once a thread has this many vectors.
constexpr int kBlocksPerSm = 3;
constexpr int kLargestUsefulTeam = 256;

// Returns the number of groups in a strip: the fewest that make whole vectors, and more while a pixel's share
// is under `bytes`. Returns 0 if no number works.
int strip_groups(const GroupNormProblem& problem, int bytes) {
  const int64_t fewest = kVectorValues / std::gcd(problem.channels, int64_t{kVectorValues});
  int chosen = 0;
  for (int64_t groups = fewest; groups <= kMostStripGroups; groups += fewest) {
    const int64_t channels = groups * problem.channels;
    if (problem.groups % groups != 0 || channels > int64_t{kGroupNormThreads} * kVectorValues) continue;
    chosen = static_cast<int>(groups);
    if (channels * size_of(problem.x.dtype) >= bytes) break;
  }
  return chosen;
}

struct StripCut {
  int64_t count;
  int64_t vectors;  // The vectors that each thread would have if one block took a whole strip.
};

// Returns as many slices as can have an SM each, or more if those slices would still be long.
int cluster_size(StripCut strips, const Gpu& gpu) {
  const auto largest = [&](int blocks_per_sm) {
    auto size = static_cast<int>(std::clamp<int64_t>(strips.vectors / 2, 1, kMaxClusterSize));
    while (size > 1 && strips.count > int64_t{blocks_per_sm} * gpu.resident_clusters[size]) --size;
    return size;
  };
  return largest(strips.vectors < int64_t{kVectorsWorthALaunch} * largest(1) ? 1 : kBlocksPerSm);
}

void cut_slices(GpuGroupNormPlan& plan, int64_t pixels, int64_t slices) {
  plan.slice_pixels = round_up(ceil_div(pixels, slices), kVectorValues);
  plan.slices = static_cast<int>(ceil_div(pixels, plan.slice_pixels));
}

// Returns a plan that reads x once, if every block can have an SM and keep its slice in shared memory.
std::optional<GpuGroupNormPlan> holding_plan(const GroupNormProblem& problem, int64_t images,
                                             const Gpu& gpu) {
  constexpr int kVectorBytes = 2 * kVectorValues;
  constexpr int kVectorsWorthASlice = 512;
  constexpr int kVectorsWorthMoreThreads = 2048;
  if (size_of(problem.x.dtype) != 2 || problem.channels < kVectorValues) return std::nullopt;
  GpuGroupNormPlan plan{
      .channels_last = true, .strip_groups = strip_groups(problem, kLineBytes / 2), .sm_limit = gpu.sm_count};
  const int64_t strips = images * (problem.groups / plan.strip_groups);
  const auto vectors = static_cast<int>(problem.channels * plan.strip_groups / kVectorValues);
  auto slices = static_cast<int>(
      std::clamp<int64_t>(problem.pixels * vectors / kVectorsWorthASlice, 1, kMaxClusterSize));
  while (slices > 0 && strips > gpu.resident_clusters[slices]) --slices;
  if (slices == 0) return std::nullopt;
  cut_slices(plan, problem.pixels, slices);
  plan.clustered = plan.slices > 1;
  if (plan.slice_pixels * vectors > kVectorsWorthMoreThreads) plan.threads = kHoldingThreads;
  const int64_t bytes = ceil_div(plan.slice_pixels, plan.threads / vectors) * plan.threads * kVectorBytes;
  if (bytes > kMostHeldBytes) return std::nullopt;
  // With less shared memory, the blocks would crowd onto the first SMs that the previous kernel leaves.
  plan.held_bytes = std::max(static_cast<int>(bytes), kHalfSharedBytes);
  return plan;
}

}  // namespace

GpuRowNormPlan plan_gpu_norm(const RowNormProblem& problem, const Gpu& gpu, const Options& options) {
  const Dtype dtype = problem.x.dtype;
  const Dtype factors = dtype_of_factors(problem);
  const bool quantizes = problem.out_scales.present();
  const bool suits = problem.statistic != RowStatistic::kNone && problem.columns % kVectorValues == 0 &&
                     problem.columns <= int64_t{kLargestRowTeam} * kHeldVectors * kVectorValues &&
                     has_whole_vectors(problem.x, dtype) && has_whole_vectors(problem.residual, dtype) &&
                     has_whole_vectors(problem.sum, dtype) && has_whole_vectors(problem.weight, factors) &&
                     has_whole_vectors(problem.bias, factors) &&
                     has_whole_vectors(problem.out, problem.out.dtype);
  GpuRowNormPlan plan{.sm_limit = usable_sms(gpu, options.num_sms)};
  if (!suits) return plan;
  // With an FP8 result, a team must span the neighbouring lanes that share a scale.
  const auto threads = static_cast<unsigned>(ceil_div(problem.columns, kHeldVectors * kVectorValues));
  plan.team =
      std::max<int>(std::bit_ceil(threads), quantizes ? RowNormProblem::kScaleColumns / kVectorValues : 4);
  plan.short_rows = is_plain_norm(problem) && plan.team <= kLargestShortRowTeam;
  // A larger team finishes sooner as long as all rows still run at once, but a row's bits depend on its size.
  const int64_t largest = std::min({int64_t{plan.short_rows ? kLargestShortRowTeam : kLargestUsefulTeam},
                                    problem.columns / kVectorValues,
                                    int64_t{kLargestRowTeam} * plan.sm_limit / problem.all_rows()});
  while (!options.batch_invariant && 2 * plan.team <= largest) plan.team *= 2;
  return plan;
}

GpuGroupNormPlan plan_gpu_norm(const GroupNormProblem& problem, const Gpu& gpu, const Options& options) {
  constexpr int kMostSlices = 128;  // Every block reads the moments of all slices.
  const Dtype dtype = problem.x.dtype;
  GpuGroupNormPlan plan{.channels_last = strip_groups(problem, 0) > 0 && problem.pixels <= INT32_MAX &&
                                         has_whole_vectors(problem.x, dtype) &&
                                         has_whole_vectors(problem.out, dtype),
                        .sm_limit = usable_sms(gpu, options.num_sms)};
  const int64_t images = options.batch_invariant ? 1 : problem.images;
  const bool has_clusters = gpu.hopper && plan.sm_limit == gpu.sm_count &&
                            problem.images * problem.groups < INT32_MAX / kMaxClusterSize;
  if (has_clusters && plan.channels_last) {
    if (const auto holding = holding_plan(problem, images, gpu)) return *holding;
  }
  const auto cut_strips = [&](int bytes) {
    plan.strip_groups = plan.channels_last ? strip_groups(problem, bytes) : 1;
    return StripCut{
        images * (problem.groups / plan.strip_groups),
        problem.pixels * problem.channels * plan.strip_groups / (int64_t{kVectorValues} * kGroupNormThreads)};
  };

  // Narrow strips give more clusters.
  StripCut strips = cut_strips(kLineBytes / 2);
  int64_t slices = has_clusters ? cluster_size(strips, gpu) : 1;
  const bool one_launch = strips.vectors < kVectorsWorthALaunch * slices;
  if (!one_launch) {
    strips = cut_strips(kLineBytes);
    slices = std::min(strips.vectors / 2, int64_t{kBlocksPerSm} * gpu.sm_count / strips.count);
  }
  cut_slices(plan, problem.pixels, std::clamp<int64_t>(slices, 1, kMostSlices));
  plan.clustered = one_launch && plan.slices > 1;
  if (!one_launch && plan.slices > 1)
    plan.workspace_bytes = problem.images * problem.groups * plan.slices * sizeof(Moments<float>);
  return plan;
}

}  // namespace ridgeline
