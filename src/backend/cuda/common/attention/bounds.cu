#include "backend/cuda/common/attention/bounds.h"

#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 32;

// A block takes one side, and each of its threads a consecutive share.
__global__ void __launch_bounds__(kThreads) clamp_bounds(const __grid_constant__ BoundsProblem problem) {
  __shared__ unsigned most_by_warp[kThreads / kLanes];
  const BoundsProblem::Side& side = blockIdx.x == 0 ? problem.queries : problem.keys;
  const auto thread = static_cast<int>(threadIdx.x);
  const int share = ceil_div(problem.count, kThreads);
  const int first = min(thread * share, problem.count);
  const int end = min(first + share, problem.count);
  const auto given = [&](int index) {
    return static_cast<unsigned>(AttentionProblem::clamped(side.given[index], side.rows));
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  unsigned most = 0;
  for (int index = first; index < end; ++index) most = max(most, given(index));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    most = max(most, __shfl_up_sync(~0U, most, distance));
  if (thread % kLanes == kLanes - 1) most_by_warp[thread / kLanes] = most;
  __syncthreads();
  most = __shfl_up_sync(~0U, most, 1);
  if (thread % kLanes == 0) most = 0;
  for (int warp = 0; warp < thread / kLanes; ++warp) most = max(most, most_by_warp[warp]);

  for (int index = first; index < end; ++index) {
    most = max(most, given(index));
    side.starts.set(index + 1, most);
  }
  if (thread == 0) {
    side.starts.set(0, 0);
    side.starts.set(problem.count + 1, side.rows);
  }
}

}  // namespace

void launch_clamp_bounds(const Queue& queue, const BoundsProblem& problem) {
  launch(queue, reinterpret_cast<const void*>(&clamp_bounds),
         {problem.keys.given.present() ? 2U : 1U, kThreads}, &problem);
}

}  // namespace ridgeline::gpu
