#include "backend/cuda/common/gemm/stage_scales.h"
#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kGroupsPerThread = kFp4ScaleRun;

// An item is kThreads rows of one half of one matrix, by kGroupsPerThread groups.
struct StageScalesParams {
  Operand halves[2];
  Operand target;
  int64_t rows;
  int64_t half_rows;
  int64_t items;
  int groups;
  FastDivisor repeats;  // The target's groups in one of the source's blocks.
  int64_t row_blocks;
  int64_t group_blocks;
  int half_count;
  BatchIndex batch_sizes;
};

__global__ void __launch_bounds__(kThreads) stage_scales(const __grid_constant__ StageScalesParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Operand& target = params.target;
  for (int64_t item = blockIdx.x; item < params.items; item += gridDim.x) {
    const auto first_group = static_cast<int>(item % params.group_blocks * kGroupsPerThread);
    const int64_t strip = item / params.group_blocks;
    const int64_t row = strip % params.row_blocks * kThreads + threadIdx.x;
    const int64_t half = strip / params.row_blocks % params.half_count;
    const BatchIndex batch = params.batch_sizes.at(strip / params.row_blocks / params.half_count);
    if (row >= params.rows) continue;
    const Operand& source = params.halves[half];
    const int64_t block_row = (source.first_row + row * source.row_step) / source.block_rows;
    uint32_t scales[kGroupsPerThread];
    uint8_t zeros[kGroupsPerThread] = {};
#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i) {
      const int block = params.repeats.divide(min(first_group + i, params.groups - 1)).quotient;
      scales[i] = source.scale_bits(batch, block_row, block);
      if (source.zeros.present()) zeros[i] = read_at<uint8_t>(source.zeros.address(batch, block_row, block));
    }
    const int64_t target_row = half * params.half_rows + row;
    if (!is_plain(target.scales.dtype)) {
      uint32_t run[kFp4ScaleRun / 4] = {};
#pragma unroll
      for (int i = 0; i < kFp4ScaleRun; ++i) run[i / 4] |= scales[i] << i % 4 * 8;
      write_at(target.scales.address(batch, target_row, first_group), uint4{run[0], run[1], run[2], run[3]});
      continue;
    }
#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i) {
      if (first_group + i >= params.groups) break;
      target.scales.store(batch, target_row, first_group + i, upcast(scales[i], source.scales.dtype));
      if (source.zeros.present())
        write_at(target.zeros.address(batch, target_row, first_group + i), zeros[i]);
    }
  }
}

}  // namespace

GemmProblem launch_stage_scales(const Queue& queue, const GemmProblem& problem, const StagedScales& staged,
                                std::byte* workspace, int sm_limit) {
  const GemmProblem result = with_staged_scales(problem, staged, workspace);
  const int64_t repeats = staged.groups == 1 ? 1 : problem.b.block_columns / staged.block_columns;
  StageScalesParams params{.halves = {problem.b, problem.b_up},
                           .target = result.b,
                           .rows = problem.n,
                           .half_rows = staged.half_rows,
                           .groups = static_cast<int>(staged.groups),
                           .repeats = FastDivisor(static_cast<int>(repeats)),
                           .row_blocks = ceil_div(problem.n, kThreads),
                           .group_blocks = ceil_div(staged.groups, kGroupsPerThread),
                           .half_count = problem.gated() ? 2 : 1,
                           .batch_sizes = staged.batch_sizes};
  params.items = params.row_blocks * params.group_blocks * params.half_count * staged.batch_sizes.outer *
                 staged.batch_sizes.inner;
  launch(queue, reinterpret_cast<const void*>(&stage_scales),
         {looping_grid(params.items, queue.gpu, sm_limit), kThreads}, &params);
  return result;
}

}  // namespace ridgeline::gpu
