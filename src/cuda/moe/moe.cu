#include "cuda/moe/moe.h"

#include "core/arithmetic.h"
#include "cuda/ptx/execution.cuh"
#include "cuda/quantize/run.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kRouteThreads = 1024;  // Each block reads every slot.
constexpr int kInFlight = 4;         // Loads that a thread issues before it waits for any.
constexpr int kLanes = 32;
constexpr int kWarps = kRouteThreads / kLanes;
constexpr unsigned kAllLanes = ~0U;

// Each warp has a consecutive share of the slots. Calls visit(slot, its expert) in all lanes together.
template <class Visit>
RL_DEVICE void scan_own_slots(const Routing& routing, Visit&& visit) {
  const auto slots = static_cast<unsigned>(routing.slots());
  const auto top_k = static_cast<unsigned>(routing.top_k);
  const unsigned share = round_up(ceil_div(slots, kWarps), kLanes);
  const unsigned first = threadIdx.x / kLanes * share;
  const unsigned end = smaller(first + share, slots);
  for (unsigned step = first; step < end; step += kInFlight * kLanes) {
    const auto slot_of = [&](int i) { return step + i * kLanes + threadIdx.x % kLanes; };
    int64_t experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned slot = smaller(slot_of(i), end - 1);
      experts[i] = routing.expert_of(slot / top_k, slot % top_k);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      visit(slot_of(i), slot_of(i) < end ? experts[i] : Routing::kElsewhere);
  }
}

// A block places one expert's slots, and counts for itself those that come before them. So no block waits for
// another, and no counter has to be cleared. One more, past the last expert, writes the last offset.
__global__ void __launch_bounds__(kRouteThreads) route(const __grid_constant__ RouteProblem problem) {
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
    static_assert(kWarps == kLanes);
    int row = __reduce_add_sync(kAllLanes, earlier_by_warp[lane] + (lane < warp ? own_by_warp[lane] : 0));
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

constexpr int kRunLength = 8;

RL_HOST_DEVICE int64_t blocks_in_row(const CombineProblem& problem) {
  return ceil_div(problem.columns, kThreads * kRunLength);
}

// For kInFlight choices from `first` on.
RL_DEVICE void add_choices(const CombineProblem& problem, const Run& run, int64_t first,
                           float (&sums)[kRunLength]) {
  const Routing& routing = problem.routing;
  bool here[kInFlight];
  int64_t positions[kInFlight];
  float weights[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t choice = smaller(first + i, routing.top_k - 1);
    here[i] = routing.expert_of(run.row, choice) != Routing::kElsewhere && choice == first + i;
    positions[i] = routing.positions[run.row * routing.top_k + choice];
    weights[i] = problem.weights.load({}, run.row, choice);
  }
  float values[kInFlight][kRunLength];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (here[i]) load_run(problem.rows, {{}, positions[i], run.column, run.length}, values[i]);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (!here[i]) continue;
#pragma unroll
    for (int j = 0; j < kRunLength; ++j) sums[j] += weights[i] * values[i][j];
  }
}

__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineProblem problem) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t blocks = blocks_in_row(problem);
  for (int64_t block = blockIdx.x; block < problem.routing.tokens * blocks; block += gridDim.x) {
    const int64_t column = (block % blocks * kThreads + threadIdx.x) * kRunLength;
    if (column >= problem.columns) continue;
    const Run run{
        {}, block / blocks, column, static_cast<int>(smaller<int64_t>(problem.columns - column, kRunLength))};
    float sums[kRunLength] = {};
    for (int64_t first = 0; first < problem.routing.top_k; first += kInFlight)
      add_choices(problem, run, first, sums);
    if (problem.residual.present()) {
      float residual[kRunLength];
      load_run(problem.residual, run, residual);
#pragma unroll
      for (int j = 0; j < kRunLength; ++j) sums[j] += residual[j];
    }
    store_run(problem.out, run, sums);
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
                   int sm_limit, int threads = kThreads) {
  launch(queue, reinterpret_cast<const void*>(kernel), {looping_grid(blocks, queue.gpu, sm_limit), threads},
         &problem);
}

}  // namespace

void launch_route(const Queue& queue, const RouteProblem& problem, int sm_limit) {
  launch_blocks(queue, &route, problem, problem.routing.experts + 1, sm_limit, kRouteThreads);
}

void launch_combine(const Queue& queue, const CombineProblem& problem, int sm_limit) {
  launch_blocks(queue, &combine, problem, problem.routing.tokens * blocks_in_row(problem), sm_limit);
}

void launch_narrow(const Queue& queue, const NarrowProblem& problem, int sm_limit) {
  launch_blocks(queue, &narrow, problem, ceil_div(problem.count, kThreads), sm_limit);
}

}  // namespace ridgeline::gpu
