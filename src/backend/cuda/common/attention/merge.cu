// The kernel that merges split-KV partial results from the workspace.
#include "backend/cuda/common/attention/merge.h"

#include "backend/cuda/common/attention/merge.cuh"
#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kFewSplits = 4;
constexpr int kManySplits = 16;

struct MergeParams {
  AttentionProblem problem;
  PartialResults partial;
  FastDivisor packed_heads;
  FastDivisor queries;
  FastDivisor head_groups;
  FastDivisor quads;  // A row has this many quads, and a thread merges one of them.
  int rows;
  int rows_in_block;
};

template <int kInFlight>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ MergeParams params) {
  const AttentionProblem& problem = params.problem;
  const PartialResults& partial = params.partial;
  const auto [own_row, quad] = params.quads.divide(static_cast<int>(threadIdx.x));
  if (own_row >= params.rows_in_block) return;
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x) * params.rows_in_block + own_row; index < params.rows;
       index += static_cast<int>(gridDim.x) * params.rows_in_block) {
    const auto [rest, packed] = params.packed_heads.divide(index);
    const auto [matrix, query] = params.queries.divide(rest);
    const auto [sequence, group] = params.head_groups.divide(matrix);
    const int head = group * params.packed_heads.divisor() + packed;
    const ResultRow row{{sequence, head}, query};
    const float4* parts = partial.of(index);
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    const float sink = problem.sink_of(head);
    MergedQuad merged;
    merged.add<kInFlight>(parts, partial.splits, partial.part_quads, quad);
    if (problem.out.dtype == Dtype::kBfloat16) {
      merged.store<Dtype::kBfloat16>(problem, row, quad, sink);
    } else {
      merged.store<Dtype::kFloat16>(problem, row, quad, sink);
    }
  }
}

}  // namespace

void launch_merge(const Queue& queue, const AttentionProblem& problem, const AttentionTiling& tiling,
                  const PartialResults& partial, int sm_limit) {
  const int quads = partial.part_quads - kTotalQuads;
  const MergeParams params{problem,
                           partial,
                           FastDivisor(tiling.packed_heads),
                           FastDivisor(problem.queries),
                           FastDivisor(problem.heads / tiling.packed_heads),
                           FastDivisor(quads),
                           AttentionScheduler(problem, tiling).split_rows(problem),
                           kThreads / quads};
  launch(
      queue,
      reinterpret_cast<const void*>(partial.splits <= kFewSplits ? &merge<kFewSplits> : &merge<kManySplits>),
      {looping_grid(ceil_div(params.rows, params.rows_in_block), queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
