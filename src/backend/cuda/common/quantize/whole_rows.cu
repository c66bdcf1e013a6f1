// A team of threads holds a row in its registers, and so reads it once.
#include "backend/cuda/common/quantize/whole_rows.h"

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/packed_vector.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kLeastThreads = 128;

struct RowsParams {
  QuantizeProblem problem;
  FastDivisor rows;
  FastDivisor batch_inner;
  int all_rows;
  int team;
  int block_rows;
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kLargestRowTeam, 2)
    quantize_rows(const __grid_constant__ RowsParams params) {
  using Packed = PackedVector<kDtype>;
  __shared__ Team::Scratch scratch;
  const Team team(params.team, scratch);
  const QuantizeProblem& problem = params.problem;
  const Operand& target = problem.quantized;
  const int step = team.size() * kVectorValues;
  const int column = team.member() * kVectorValues;
#pragma unroll 1
  for (int first = static_cast<int>(blockIdx.x) * params.block_rows; first < params.all_rows;
       first += static_cast<int>(gridDim.x) * params.block_rows) {
    const int index = first + team.index();
    const auto [matrix, row] = params.rows.divide(min(index, params.all_rows - 1));
    const auto [outer, inner] = params.batch_inner.divide(matrix);
    const BatchIndex batch{outer, inner};
    const int left = index < params.all_rows ? static_cast<int>(problem.columns) - column : 0;
    const std::byte* source = problem.plain.address(batch, row, column);
    std::byte* codes = target.values.address(batch, row, column);
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    Packed vectors[kHeldVectors];
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) vectors[i] = Packed::at(source + 2 * i * step, i * step < left);
    // Shifting a value's bits to the top of the word leaves out its sign.
    uint32_t most = 0;
#pragma unroll
    for (const Packed& vector : vectors) {
#pragma unroll
      for (const uint32_t word : vector.vector.words) most = max(most, max(word << 17, word << 1));
    }
    const BlockScale block = problem.rule.choose(magnitude_bits(upcast(team.maximum(most) >> 17, kDtype)),
                                                 target.global(batch, row));
    if (left > 0 && column == 0) store_scale(target, batch, row, 0, true, block);
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      if (i * step >= left) break;
      VectorValues values;
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) values[j] = vectors[i][j] * block.multiplier;
      const Words<kVectorValues> rounded{{round_four<E4m3>(values), round_four<E4m3>(values + 4)}};
      write_at(codes + i * step, block.valid() ? rounded : Words<kVectorValues>{});
    }
  }
}

}  // namespace

void launch_quantize_rows(const Queue& queue, const QuantizeProblem& problem, const GpuQuantizePlan& plan) {
  const int threads = std::max(plan.row_team, kLeastThreads);
  const RowsParams params{problem,
                          FastDivisor(static_cast<int>(problem.rows)),
                          FastDivisor(static_cast<int>(problem.batch_sizes.inner)),
                          static_cast<int>(problem.block_count()),
                          plan.row_team,
                          threads / plan.row_team};
  const auto kernel = problem.plain.dtype == Dtype::kFloat16 ? &quantize_rows<Dtype::kFloat16>
                                                             : &quantize_rows<Dtype::kBfloat16>;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(ceil_div(params.all_rows, params.block_rows), queue.gpu, plan.sm_limit), threads},
         &params);
}

}  // namespace ridgeline::gpu
