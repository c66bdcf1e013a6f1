// Clamps variable-length attention's cumulative sequence lengths, as BoundsProblem defines it.
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "problem/attention/problem.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 32;

// Takes a running maximum. One block handles the queries and one the keys, and each thread a consecutive
// range.
__global__ void __launch_bounds__(kThreads) clamp_bounds(const __grid_constant__ BoundsProblem problem) {
  __shared__ unsigned max_by_warp[kThreads / kLanes];
  const BoundsProblem::Side& side = blockIdx.x == 0 ? problem.queries : problem.keys;
  const auto thread = static_cast<int>(threadIdx.x);
  const int share = ceil_div(problem.count, kThreads);
  const int first = min(thread * share, problem.count);
  const int end = min(first + share, problem.count);
  const auto given = [&](int index) {
    return static_cast<unsigned>(clamped_index(side.given[index], side.rows));
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  unsigned running_max = 0;
  for (int index = first; index < end; ++index) running_max = max(running_max, given(index));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    running_max = max(running_max, __shfl_up_sync(~0U, running_max, distance));
  if (thread % kLanes == kLanes - 1) max_by_warp[thread / kLanes] = running_max;
  __syncthreads();
  running_max = __shfl_up_sync(~0U, running_max, 1);
  if (thread % kLanes == 0) running_max = 0;
  for (int warp = 0; warp < thread / kLanes; ++warp) running_max = max(running_max, max_by_warp[warp]);

  for (int index = first; index < end; ++index) {
    running_max = max(running_max, given(index));
    side.starts.set(index + 1, running_max);
  }
  if (thread == 0) {
    side.starts.set(0, 0);
    side.starts.set(problem.count + 1, side.rows);
  }
}

void launch_clamp_bounds(const Queue& queue, const BoundsProblem& problem, int /*sm_limit*/) {
  launch(queue, reinterpret_cast<const void*>(&clamp_bounds),
         {problem.keys.given.present() ? 2U : 1U, kThreads}, &problem);
}

const Registration kBoundsKernel(simple_kernel<BoundsProblem, launch_clamp_bounds>("bounds"));

}  // namespace
}  // namespace ridgeline::gpu
