// The kernel that chooses experts. A block is one warp, and takes one token at a time.
#include "backend/cuda/common/moe/warp_lanes.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sync/parameters.cuh"

namespace ridgeline::gpu {
namespace {

__global__ void __launch_bounds__(kWarpSize) route(const __grid_constant__ RouteProblem problem) {
  const Router<WarpLanes> router(problem, reinterpret_cast<uint32_t*>(ptx::dynamic_shared_memory()));
  if (!touch_parameters(problem)) return;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int64_t token = blockIdx.x; token < problem.tokens; token += gridDim.x) router.route(token);
}

void launch_route(const Queue& queue, const RouteProblem& problem, int sm_limit) {
  launch(queue, reinterpret_cast<const void*>(&route),
         {looping_grid(problem.tokens, queue.gpu, sm_limit), kWarpSize,
          problem.scratch_words() * static_cast<int>(sizeof(uint32_t))},
         &problem);
}

const Registration kRouteKernel(simple_kernel<RouteProblem, launch_route>("route"));

}  // namespace
}  // namespace ridgeline::gpu
