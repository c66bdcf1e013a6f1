// The kernel that merges two finished results of attention, as MergeProblem defines it.
#include <bit>

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "core/arithmetic.h"
#include "problem/attention/merge_problem.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorLength = 8;

struct MergeResultsParams {
  MergeProblem problem;
  int row_shift;  // A row has 2^row_shift threads.
  int64_t blocks_in_matrix;
  int64_t blocks;
};

__global__ void __launch_bounds__(kThreads) merge_results(const __grid_constant__ MergeResultsParams params) {
  const MergeProblem& problem = params.problem;
  const auto own_vector = static_cast<int>(threadIdx.x % (1U << params.row_shift));
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t block = blockIdx.x; block < params.blocks; block += gridDim.x) {
    const BatchIndex batch = problem.batch_sizes.at(block / params.blocks_in_matrix);
    const int64_t row = (block % params.blocks_in_matrix * kThreads + threadIdx.x) >> params.row_shift;
    if (row >= problem.rows) continue;
    const MergeProblem::Shares shares = problem.shares_of(batch, row);
    if (own_vector == 0) problem.log_sum_exp.store(batch, row, 0, shares.log_sum_exp);
    for (int64_t column = int64_t{own_vector} * kVectorLength; column < problem.columns;
         column += kVectorLength << params.row_shift) {
      const VectorSpan span{batch, row, column,
                            static_cast<int>(min(problem.columns - column, int64_t{kVectorLength}))};
      float values[2][kVectorLength];
      load_vector(problem.parts[0], span, values[0]);
      load_vector(problem.parts[1], span, values[1]);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) values[0][i] = shares.merged(values[0][i], values[1][i]);
      store_vector(problem.out, span, values[0]);
    }
  }
}

void launch_merge_results(const Queue& queue, const MergeProblem& problem, int sm_limit) {
  const auto vectors =
      static_cast<unsigned>(smaller(ceil_div(problem.columns, kVectorLength), int64_t{kThreads}));
  const int row_shift = std::countr_zero(std::bit_ceil(vectors));
  const int64_t blocks_in_matrix = ceil_div(problem.rows, kThreads >> row_shift);
  const MergeResultsParams params{problem, row_shift, blocks_in_matrix,
                                  blocks_in_matrix * problem.batch_sizes.outer * problem.batch_sizes.inner};
  launch(queue, reinterpret_cast<const void*>(&merge_results),
         {looping_grid(params.blocks, queue.gpu, sm_limit), kThreads}, &params);
}

const Registration kMergeKernel(simple_kernel<MergeProblem, launch_merge_results>("merge"));

}  // namespace
}  // namespace ridgeline::gpu
