// The kernel that chooses experts. A block is one warp, and takes one token at a time.
#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sync/parameters.cuh"
#include "backend/cuda/plan/gemm/tile.h"
#include "problem/moe/route_problem.h"

namespace ridgeline::gpu {
namespace {

struct WarpLanes {
  static constexpr int kCount = kWarpSize;
  RL_DEVICE static int index() { return ptx::lane_index(); }
  RL_DEVICE static void synchronise() { __syncwarp(); }
  RL_DEVICE static uint32_t maximum(uint32_t value) { return __reduce_max_sync(~0U, value); }
  RL_DEVICE static float sum(float value) {
    float values[] = {value};
    Team::add_among_lanes(values, kWarpSize);
    return values[0];
  }

  RL_DEVICE static void load_row(const Matrix& matrix, int64_t row, int count, uint32_t* bits) {
    constexpr int kInFlight = 4;
    visit_dtype(matrix.dtype, [&](auto dtype) {
#pragma unroll 1
      for (int first = index(); first < count; first += kInFlight * kCount) {
        uint32_t loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          loaded[i] = load_bits(matrix.address({}, row, min(first + i * kCount, count - 1)), dtype.kValue);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i * kCount < count)
            bits[first + i * kCount] = same_bits<uint32_t>(upcast(loaded[i], dtype.kValue));
        }
      }
    });
  }
};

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
