#include "cuda/moe/moe.h"

#include "core/arithmetic.h"
#include "cuda/ptx/execution.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 32;
constexpr int kWarps = kThreads / kLanes;
constexpr unsigned kAllLanes = ~0U;

// Each warp has a consecutive share of the slots. Calls visit(slot, its expert) in all lanes together.
template <class Visit>
RL_DEVICE void scan_own_slots(const Routing& routing, Visit&& visit) {
  const auto slots = static_cast<unsigned>(routing.slots());
  const auto top_k = static_cast<unsigned>(routing.top_k);
  const unsigned share = round_up(ceil_div(slots, kWarps), kLanes);
  for (unsigned step = 0; step < share; step += kLanes) {
    const unsigned slot = threadIdx.x / kLanes * share + step + threadIdx.x % kLanes;
    visit(slot, slot < slots ? routing.expert_of(slot / top_k, slot % top_k) : Routing::kElsewhere);
  }
}

// A block places one expert's slots, and counts for itself those that come before them. So no block waits for
// another, and no counter has to be cleared. One more, past the last expert, writes the last offset.
__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ RouteProblem problem) {
  __shared__ int earlier_by_warp[kWarps];
  __shared__ int own_by_warp[kWarps];
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Routing& routing = problem.routing;
  const unsigned warp = threadIdx.x / kLanes;
  const unsigned lane = threadIdx.x % kLanes;
  for (int64_t expert = blockIdx.x; expert <= routing.experts; expert += gridDim.x) {
    int earlier = 0;
    int own = 0;
    scan_own_slots(routing, [&](unsigned /*slot*/, int64_t chosen) {
      earlier += chosen != Routing::kElsewhere && chosen < expert ? 1 : 0;
      own += chosen == expert ? 1 : 0;
    });
    earlier = __reduce_add_sync(kAllLanes, earlier);
    own = __reduce_add_sync(kAllLanes, own);
    __syncthreads();
    if (lane == 0) {
      earlier_by_warp[warp] = earlier;
      own_by_warp[warp] = own;
    }
    __syncthreads();
    int row = 0;
    for (unsigned other = 0; other < kWarps; ++other)
      row += earlier_by_warp[other] + (other < warp ? own_by_warp[other] : 0);
    if (threadIdx.x == 0) problem.offsets.set(expert, row);
    if (own == 0) continue;
    scan_own_slots(routing, [&](unsigned slot, int64_t chosen) {
      const unsigned takers = __ballot_sync(kAllLanes, chosen == expert);
      if (chosen == expert) {
        const int position = row + __popc(takers & ((1U << lane) - 1));
        routing.positions.set(slot, position);
        problem.sources.set(position, slot / static_cast<unsigned>(routing.top_k));
      }
      row += __popc(takers);
    });
  }
}

RL_HOST_DEVICE int64_t runs_in_row(const CombineProblem& problem) {
  return ceil_div(problem.columns, kThreads);
}

__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineProblem problem) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Routing& routing = problem.routing;
  const int64_t runs = runs_in_row(problem);
  for (int64_t run = blockIdx.x; run < routing.tokens * runs; run += gridDim.x) {
    const int64_t token = run / runs;
    const int64_t column = run % runs * kThreads + threadIdx.x;
    if (column >= problem.columns) continue;
    float sum = 0;
    for (int64_t choice = 0; choice < routing.top_k; ++choice) {
      if (routing.expert_of(token, choice) == Routing::kElsewhere) continue;
      sum += problem.weights.load({}, token, choice) *
             problem.rows.load({}, routing.positions[token * routing.top_k + choice], column);
    }
    if (problem.residual.present()) sum += problem.residual.load({}, token, column);
    problem.out.store({}, token, column, sum);
  }
}

__global__ void __launch_bounds__(kThreads) narrow(const __grid_constant__ NarrowProblem problem) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < problem.count;
       index += int64_t{gridDim.x} * kThreads) {
    problem.narrow(index);
  }
}

template <class Problem>
void launch_blocks(const Queue& queue, void (*kernel)(Problem), const Problem& problem, int64_t blocks,
                   int sm_limit) {
  launch(queue, reinterpret_cast<const void*>(kernel), {looping_grid(blocks, queue.gpu, sm_limit), kThreads},
         &problem);
}

}  // namespace

void launch_route(const Queue& queue, const RouteProblem& problem, int sm_limit) {
  launch_blocks(queue, &route, problem, problem.routing.experts + 1, sm_limit);
}

void launch_combine(const Queue& queue, const CombineProblem& problem, int sm_limit) {
  launch_blocks(queue, &combine, problem, problem.routing.tokens * runs_in_row(problem), sm_limit);
}

void launch_narrow(const Queue& queue, const NarrowProblem& problem, int sm_limit) {
  launch_blocks(queue, &narrow, problem, ceil_div(problem.count, kThreads), sm_limit);
}

}  // namespace ridgeline::gpu
