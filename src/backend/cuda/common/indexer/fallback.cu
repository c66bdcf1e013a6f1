// The indexer's fallback kernel. A block takes one query, and each thread one of its columns.
#include "backend/cuda/common/indexer/fallback.h"

#include "backend/cuda/common/ptx/execution.cuh"
#include "core/operand.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
// This much of the query is in shared memory at once.
constexpr int kHeads = 32;
constexpr int kHeadDimChunk = 64;

struct FallbackParams {
  IndexerProblem problem;
  Operand q;
  Operand k;
  int column_blocks;
  int64_t blocks;
};

// `place` is null in a thread that only helps to load the query.
RL_DEVICE float logit_of(const FallbackParams& params, int sequence, int query, const KeyPlace* place) {
  __shared__ float heads[kHeadDimChunk][kHeads];
  const IndexerProblem& problem = params.problem;
  const float scale = place != nullptr ? params.k.scale({place->batch, 0}, place->row, 0) : 0;
  float logit = 0;
  for (int first_head = 0; first_head < problem.heads; first_head += kHeads) {
    float dots[kHeads] = {};
    for (int first = 0; first < problem.head_dim; first += kHeadDimChunk) {
      const int columns = min(kHeadDimChunk, problem.head_dim - first);
      __syncthreads();
      for (auto index = static_cast<int>(threadIdx.x); index < columns * kHeads; index += kThreads) {
        const int head = min(first_head + index % kHeads, problem.heads - 1);
        heads[index / kHeads][index % kHeads] =
            params.q.stored_value({sequence, head}, query, first + index / kHeads);
      }
      __syncthreads();
      for (int column = 0; column < columns && place != nullptr; ++column) {
        const float value = params.k.stored_value({place->batch, 0}, place->row, first + column);
#pragma unroll
        for (int head = 0; head < kHeads; ++head) dots[head] = fmaf(value, heads[column][head], dots[head]);
      }
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (const float dot = dots[head] * scale; first_head + head < problem.heads)
        logit = fmaf(problem.weights.load({sequence, 0}, query, first_head + head), dot < 0 ? 0 : dot, logit);
    }
  }
  return logit;
}

__global__ void __launch_bounds__(kThreads) plain_indexer(const __grid_constant__ FallbackParams params) {
  const IndexerProblem& problem = params.problem;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t block = blockIdx.x; block < params.blocks; block += gridDim.x) {
    const auto row = static_cast<int>(block / params.column_blocks);
    const int first_column = static_cast<int>(block % params.column_blocks) * kThreads;
    const int sequence = row / problem.queries;
    const int query = row % problem.queries;
    const auto [begin, end, shift] = problem.range_of(sequence, query);
    const int column = first_column + static_cast<int>(threadIdx.x);
    const bool inside = column + shift >= begin && column + shift < end;
    const KeyPlace place = inside ? problem.place_of(sequence, column + shift) : KeyPlace{};
    const bool any_inside = first_column + shift < end && first_column + shift + kThreads > begin;
    const float logit = any_inside ? logit_of(params, sequence, query, inside ? &place : nullptr) : 0;
    if (inside || (problem.fills && column < problem.columns))
      problem.out.store({sequence, 0}, query, column, inside ? logit : -INFINITY);
  }
}

}  // namespace

void launch_indexer_fallback(const Queue& queue, const IndexerProblem& problem, int sm_limit) {
  const int column_blocks = ceil_div(problem.columns, kThreads);
  const FallbackParams params{problem,
                              {.values = problem.q},
                              {.values = problem.k, .scales = problem.k_scales, .block_columns = kWholeAxis},
                              column_blocks,
                              int64_t{problem.sequences} * problem.queries * column_blocks};
  launch(queue, reinterpret_cast<const void*>(&plain_indexer),
         {looping_grid(params.blocks, queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
