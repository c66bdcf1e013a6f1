// The kernels around a mixture of experts' GEMMs: sorting slots by expert, combining results, and narrowing
// indices.
#include <algorithm>

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/common/runtime/registry.h"
#include "core/arithmetic.h"
#include "problem/moe/problem.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kSortThreads = 1024;  // Sorting has large blocks because each block reads every slot.
constexpr int kInFlight = 8;        // A thread issues this many loads before it waits for any.
constexpr int kLanes = 32;
constexpr int kWarps = kSortThreads / kLanes;
constexpr unsigned kAllLanes = ~0U;
constexpr unsigned kNoExpert = ~0U;

struct SortParams : SortSlotsProblem {
  FastDivisor top_k;
  bool dense;  // Whether the expert ids are contiguous.
};

// Calls `visit(slot, its expert)` in all lanes together, over the warp's consecutive share of the slots.
template <class Id, class Visit>
RL_DEVICE void scan_own_slots(const SortParams& problem, Visit&& visit) {
  const Routing& routing = problem.routing;
  const auto slots = static_cast<unsigned>(routing.slots());
  const unsigned share = round_up(ceil_div(slots, kWarps), kLanes);
  const unsigned first = threadIdx.x / kLanes * share;
  const unsigned end = smaller(first + share, slots);
  const auto expert_of = [&](Id id) {
    // An id below this device's first expert wraps round, and so fails the test too.
    const Id own = id - static_cast<Id>(routing.first_expert);
    return own < static_cast<Id>(routing.experts) ? static_cast<unsigned>(own) : kNoExpert;
  };
#pragma unroll 1
  for (unsigned step = first; step < end; step += kInFlight * kLanes) {
    const auto slot_of = [&](int i) { return step + i * kLanes + threadIdx.x % kLanes; };
    Id ids[kInFlight];
    if (problem.dense && step + kInFlight * kLanes <= end) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        ids[i] = (reinterpret_cast<const Id*>(routing.ids.data) + slot_of(0))[i * kLanes];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) visit(slot_of(i), expert_of(ids[i]));
      continue;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [token, choice] = problem.top_k.divide(static_cast<int>(smaller(slot_of(i), end - 1)));
      ids[i] = read_at<Id>(routing.ids.data + static_cast<unsigned>(token) * routing.ids.row_step +
                           static_cast<unsigned>(choice) * routing.ids.column_step);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (step + i * kLanes >= end) break;
      visit(slot_of(i), slot_of(i) < end ? expert_of(ids[i]) : kNoExpert);
    }
  }
}

// A stable sort of slots by expert. A block places one expert's slots, and itself counts the slots of earlier
// experts, so no block waits for another and no counter has to be cleared. One extra block, past the last
// expert, writes the final offset.
template <class Id>
__global__ void __launch_bounds__(kSortThreads) sort_slots(const __grid_constant__ SortParams problem) {
  __shared__ int earlier_by_warp[kWarps];
  __shared__ int own_by_warp[kWarps];
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Routing& routing = problem.routing;
  const unsigned warp = threadIdx.x / kLanes;
  const unsigned lane = threadIdx.x % kLanes;
  for (unsigned expert = blockIdx.x; expert <= routing.experts; expert += gridDim.x) {
    int earlier = 0;
    int own = 0;
    scan_own_slots<Id>(problem, [&](unsigned /*slot*/, unsigned chosen) {
      earlier += chosen < expert ? 1 : 0;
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
    int row = __reduce_add_sync(kAllLanes, (lane * kLanes < routing.slots() ? earlier_by_warp[lane] : 0) +
                                               (lane < warp ? own_by_warp[lane] : 0));
    if (threadIdx.x == 0) problem.offsets.set(expert, row);
    if (own == 0) continue;
    scan_own_slots<Id>(problem, [&](unsigned slot, unsigned chosen) {
      const unsigned takers = __ballot_sync(kAllLanes, chosen == expert);
      if (chosen == expert) {
        const int position = row + __popc(takers & ((1U << lane) - 1));
        reinterpret_cast<int*>(routing.positions.data)[slot] = position;
        reinterpret_cast<int*>(problem.sources.data)[position] =
            problem.top_k.divide(static_cast<int>(slot)).quotient;
      }
      row += __popc(takers);
    });
  }
}

constexpr int kVectorLength = 8;

// Adds the weighted rows of a token's kInFlight expert choices from `first` on. One lane looks up each
// choice, so the whole warp must call this.
template <Dtype kDtype>
RL_DEVICE void add_choices(const CombineProblem& problem, const VectorSpan& span, int64_t first,
                           float (&acc)[kVectorLength]) {
  const Routing& routing = problem.routing;
  const int64_t wanted = first + threadIdx.x % kInFlight;
  const int64_t choice = smaller(wanted, routing.top_k - 1);
  const int position = routing.row_of(span.row, choice);
  const float weight = problem.weights.load({}, span.row, choice);
  const bool here = routing.expert_of(span.row, choice) != Routing::kElsewhere && choice == wanted;

  // Only the rows need the PDL wait: everything else was written before the second GEMM began.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  constexpr int kSize = size_of(kDtype);
  using Vector = Words<kVectorLength * kSize>;
  const std::byte* column = problem.rows.data + span.column * kSize;
  const auto add = [&](int i, int row, auto&& value_at) {
    const auto factor = same_bits<float>(__shfl_sync(kAllLanes, same_bits<uint32_t>(weight), i));
#pragma unroll
    for (int j = 0; j < kVectorLength; ++j) {
      if (row >= 0 && j < span.length) acc[j] += factor * upcast(value_at(j), kDtype);
    }
  };
  const auto row_of = [&](int i) { return __shfl_sync(kAllLanes, here ? position : -1, i); };
  const auto address = [&](int row) { return column + row * problem.columns * kSize; };
  if (problem.columns % kVectorLength != 0) {
#pragma unroll 1
    for (int i = 0; i < kInFlight; ++i) {
      const int row = row_of(i);
      add(i, row, [&](int j) { return load_bits(address(row) + j * kSize, kDtype); });
    }
    return;
  }
  int rows[kInFlight];
  Vector vectors[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    rows[i] = row_of(i);
    if (rows[i] >= 0 && span.length > 0) vectors[i] = read_at<Vector>(address(rows[i]));
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i)
    add(i, rows[i], [&](int j) { return vectors[i].words[j * kSize / 4] >> j * kSize % 4 * 8; });
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineProblem problem) {
  constexpr int64_t kBlockColumns = int64_t{kThreads} * kVectorLength;
  if (problem.routing.top_k == 0) ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int64_t token = blockIdx.y; token < problem.routing.tokens; token += gridDim.y) {
#pragma unroll 1
    for (int64_t start = blockIdx.x * kBlockColumns; start < problem.columns;
         start += gridDim.x * kBlockColumns) {
      const int64_t column = start + threadIdx.x * kVectorLength;
      const VectorSpan span{
          {}, token, column, static_cast<int>(smaller<int64_t>(problem.columns - column, kVectorLength))};
      float acc[kVectorLength] = {};
#pragma unroll 1
      for (int64_t first = 0; first < problem.routing.top_k; first += kInFlight)
        add_choices<kDtype>(problem, span, first, acc);
      if (problem.residual.present()) {
        float residual[kVectorLength];
        load_vector(problem.residual, span, residual);
#pragma unroll
        for (int j = 0; j < kVectorLength; ++j) acc[j] += residual[j];
      }
      Matrix out = problem.out;
      out.dtype = kDtype;
      store_vector(out, span, acc);
    }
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

void launch_sort(const Queue& queue, const SortSlotsProblem& problem, int sm_limit) {
  const Routing& routing = problem.routing;
  const int64_t size = routing.ids.wide ? sizeof(int64_t) : sizeof(int32_t);
  const bool dense =
      routing.ids.row_step == routing.top_k * size && (routing.top_k == 1 || routing.ids.column_step == size);
  // Launch no more warps than can have one slot in each lane.
  const auto threads = static_cast<int>(round_up(std::min<int64_t>(routing.slots(), kSortThreads), kLanes));
  launch_blocks(queue, routing.ids.wide ? &sort_slots<uint64_t> : &sort_slots<uint32_t>,
                SortParams{problem, FastDivisor(static_cast<int>(routing.top_k)), dense}, routing.experts + 1,
                sm_limit, threads);
}

void launch_combine(const Queue& queue, const CombineProblem& problem, int sm_limit) {
  constexpr int64_t kMostInGrid = 65535;
  const int64_t grid_x = std::min(ceil_div(problem.columns, kThreads * kVectorLength), kMostInGrid);
  const int64_t grid_y = std::min(problem.routing.tokens, kMostInGrid);
  const unsigned allowed = looping_grid(grid_x * grid_y, queue.gpu, sm_limit);
  const dim3 grid =
      allowed < grid_x * grid_y ? dim3(1, std::min<int64_t>(allowed, grid_y)) : dim3(grid_x, grid_y);
  auto kernel = &combine<Dtype::kBfloat16>;
  if (problem.out.dtype == Dtype::kFloat16) kernel = &combine<Dtype::kFloat16>;
  if (problem.out.dtype == Dtype::kFloat32) kernel = &combine<Dtype::kFloat32>;
  launch(queue, reinterpret_cast<const void*>(kernel), {grid, kThreads}, &problem);
}

void launch_narrow(const Queue& queue, const NarrowProblem& problem, int sm_limit) {
  launch_blocks(queue, &narrow, problem, ceil_div(problem.count, kThreads), sm_limit);
}

const Registration kSortKernel(simple_kernel<SortSlotsProblem, launch_sort>("moe"));
const Registration kCombineKernel(simple_kernel<CombineProblem, launch_combine>("moe"));
const Registration kNarrowKernel(simple_kernel<NarrowProblem, launch_narrow>("moe"));

}  // namespace
}  // namespace ridgeline::gpu
