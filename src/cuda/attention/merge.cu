#include "cuda/attention/merge.h"

#include "cuda/ptx/execution.cuh"
#include "cuda/ptx/math.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 16;  // Splits whose loads a thread issues before it waits for any.

struct MergeParams {
  AttentionProblem problem;
  PartialResults partial;
  FastDivisor queries;
  FastDivisor heads;
  int rows;
};

// The splits are added in order.
RL_DEVICE void merge_element(const MergeParams& params, int row, int column) {
  const AttentionProblem& problem = params.problem;
  const PartialResults& partial = params.partial;
  const auto [matrix, query] = params.queries.divide(row);
  const auto [sequence, head] = params.heads.divide(matrix);
  const int64_t first = partial.first_of(problem, {sequence, head}, query);
  std::byte* out = problem.out.address({sequence, head}, query, column);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const float sink = problem.sink_of(head);
  SoftmaxTotal total;
  float weighted = 0;
#pragma unroll 1
  for (int split = 0; split < partial.splits; split += kInFlight) {
    SoftmaxTotal totals[kInFlight];
    float sums[kInFlight] = {};
    float most = total.most;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (split + i >= partial.splits) continue;
      totals[i] = partial.totals[first + split + i];
      sums[i] = partial.sums[(first + split + i) * partial.pitch + column];
    }
#pragma unroll
    for (const SoftmaxTotal& part : totals) most = fmaxf(most, part.most);
    const float shrink = share_of<ptx::FastMath>(total.most, most);
    total = {most, total.sum * shrink};
    weighted *= shrink;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float share = share_of<ptx::FastMath>(totals[i].most, most);
      total.sum = fmaf(totals[i].sum, share, total.sum);
      weighted = totals[i].sum == 0 ? weighted : fmaf(sums[i], share, weighted);
    }
  }
  const SoftmaxEnd end = finish_softmax<ptx::FastMath>(total, sink);
  store_bits(out, problem.out.dtype, round_to(end.result_of(weighted), problem.out.dtype));
  if (column == 0 && problem.log_sum_exp.present())
    write_at(problem.log_sum_exp.address({sequence, head}, query, 0), end.log_sum_exp);
}

__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ MergeParams params) {
  for (auto row = static_cast<int>(blockIdx.x); row < params.rows; row += static_cast<int>(gridDim.x)) {
#pragma unroll 1
    for (auto column = static_cast<int>(threadIdx.x); column < params.problem.value_depth; column += kThreads)
      merge_element(params, row, column);
  }
}

}  // namespace

void launch_merge(const Queue& queue, const AttentionProblem& problem, const PartialResults& partial,
                  int sm_limit) {
  const MergeParams params{problem, partial, FastDivisor(problem.queries), FastDivisor(problem.heads),
                           problem.batches() * problem.heads * problem.queries};
  launch(queue, reinterpret_cast<const void*>(&merge),
         {looping_grid(params.rows, queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
