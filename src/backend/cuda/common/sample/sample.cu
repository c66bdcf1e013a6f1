// Samples tokens in two launches. The first summarises segments on the whole chip, and the second gives each
// row a block.
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sample/row_sampler.cuh"
#include "backend/cuda/common/sync/parameters.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kSummaryWarps = 8;

struct SamplePlan {
  int sm_limit;
  size_t workspace_bytes;
};

__global__ void __launch_bounds__(kSummaryWarps* kWarpSize)
    summarise_segments(const __grid_constant__ SampleParams params) {
  const SampleProblem& problem = params.problem;
  const int segments = problem.segments();
  const int64_t first = int64_t{blockIdx.x} * kSummaryWarps + ptx::warp_index();
  if (!touch_parameters(params)) return;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int64_t index = first; index < problem.rows * segments; index += int64_t{gridDim.x} * kSummaryWarps) {
    const int64_t row = index / segments;
    const SampleRules rules = problem.rules_of(row);
    const SegmentLogits logits(problem, row, static_cast<int>(index - row * segments));
    float most = -INFINITY;
#pragma unroll
    for (const float logit : logits.values) most = fmaxf(most, logit);
    most = value_of_key(__reduce_max_sync(~0U, ordered_key(most)));
    const float weight = rules.is_greedy(most) ? 0 : logits.sum([&](float logit) {
      return rules.weight<ptx::FastMath>(logit, most);
    });
    if (ptx::lane_index() == 0) params.summaries[index] = {most, weight};
  }
}

__global__ void __launch_bounds__(kSamplerThreads) sample_rows(const __grid_constant__ SampleParams params) {
  __shared__ SamplerScratch scratch;
  if (!touch_parameters(params)) return;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < params.problem.rows; row += gridDim.x) {
    const int32_t token = RowSampler(params, row, scratch).sample();
    if (threadIdx.x == 0) write_at(params.problem.out.address({}, row, 0), token);
  }
}

SamplePlan plan_sample(const SampleProblem& problem, const Gpu& gpu, const Options& options) {
  return {usable_sms(gpu, options.num_sms),
          static_cast<size_t>(problem.rows * problem.segments()) * sizeof(SegmentSummary)};
}

void launch_sample(const Queue& queue, const SampleProblem& problem, const SamplePlan& plan,
                   std::byte* workspace) {
  const SampleParams params{problem, reinterpret_cast<SegmentSummary*>(workspace)};
  launch(queue, reinterpret_cast<const void*>(&summarise_segments),
         {looping_grid(ceil_div(problem.rows * problem.segments(), kSummaryWarps), queue.gpu, plan.sm_limit),
          kSummaryWarps * kWarpSize},
         &params);
  launch(queue, reinterpret_cast<const void*>(&sample_rows),
         {looping_grid(problem.rows, queue.gpu, plan.sm_limit), kSamplerThreads}, &params);
}

const Registration kSampleKernel(
    planned_kernel<SampleProblem, SamplePlan, plan_sample, launch_sample>("sample"));

}  // namespace
}  // namespace ridgeline::gpu
