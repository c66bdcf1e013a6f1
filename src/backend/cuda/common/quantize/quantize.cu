#include "backend/cuda/common/quantize/quantize.h"

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/vector.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = kQuantizeThreads;
constexpr int kVectorLength = kQuantizeVectorLength;
constexpr uint32_t kWholeWarp = 0xffffffffU;

using Values = float[kVectorLength];

RL_DEVICE int run_length(int64_t column, int64_t end) {
  return static_cast<int>(min(end - column, int64_t{kVectorLength}));
}

RL_DEVICE uint32_t largest_magnitude(const Values& values) {
  uint32_t most = 0;
#pragma unroll
  for (const float value : values) most = max(most, magnitude_bits(value));
  return most;
}

RL_DEVICE void encode(const Operand& target, const VectorSpan& run, Values& values, const BlockScale& block) {
  std::byte* address = target.value_slot(run.batch, run.row, run.column).address;
#pragma unroll
  for (float& value : values) value = block.valid() ? value * block.multiplier : 0.0F;
  visit_narrow(target.values.dtype, [&](auto format) {
    constexpr int kBits = kCodeBits<decltype(format)>;
    constexpr int kBytes = kVectorLength * kBits / 8;
    Words<kBytes> codes{};
#pragma unroll
    for (int i = 0; i < kVectorLength; i += 4)
      codes.words[i * kBits / 32] |= round_four<decltype(format)>(&values[i]) << i * kBits % 32;
    if (run.length == kVectorLength && holds_vector<Words<kBytes>>(target.values, address))
      return write_at(address, codes);
#pragma unroll
    for (int i = 0; i < kBytes; ++i, address += target.values.column_stride) {
      if (i * 8 < run.length * kBits)
        write_at(address, static_cast<uint8_t>(codes.words[i / 4] >> i % 4 * 8));
    }
  });
}

// The resident threads' own loads are too few to keep the memory busy, so each also asks for a later run.
constexpr int kPrefetchRuns = 1 << 17;

struct WarpBlocksParams {
  QuantizeProblem problem;
  FastDivisor lanes;
  FastDivisor column_blocks;
  FastDivisor rows;
  FastDivisor batch_inner;
  int run_count;
  int prefetching_runs;  // The first so many, which are followed by kPrefetchRuns more in memory.
};

__global__ void __launch_bounds__(kThreads)
    quantize_in_warps(const __grid_constant__ WarpBlocksParams params) {
  const QuantizeProblem& problem = params.problem;
  const Operand& target = problem.quantized;
  for (int first = static_cast<int>(blockIdx.x) * kThreads; first < params.run_count;
       first += static_cast<int>(gridDim.x) * kThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    const auto [block_index, lane] = params.lanes.divide(index);
    const auto [all_rows, block_column] = params.column_blocks.divide(block_index);
    const auto [matrix, row] = params.rows.divide(all_rows);
    const auto [outer, inner] = params.batch_inner.divide(matrix);
    const int64_t column = (int64_t{block_column} * params.lanes.divisor() + lane) * kVectorLength;
    const VectorSpan run{
        {outer, inner}, row, column, index < params.run_count ? run_length(column, problem.columns) : 0};

    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    Values values;
    if (index < params.prefetching_runs)
      ptx::prefetch(problem.plain.data +
                    int64_t{index + kPrefetchRuns} * kVectorLength * size_of(problem.plain.dtype));
    load_vector(problem.plain, run, values);
    uint32_t most = largest_magnitude(values);
#pragma unroll 1
    for (int distance = 1; distance < params.lanes.divisor(); distance *= 2)
      most = max(most, __shfl_xor_sync(kWholeWarp, most, distance));
    if (run.length <= 0) continue;
    const BlockScale block = problem.rule.choose(most, target.global(run.batch, row));
    if (lane == 0)
      store_scale(target, run.batch, row, block_column, block_column + 1 == params.column_blocks.divisor(),
                  block);
    encode(target, run, values, block);
  }
}

struct SlicesParams {
  QuantizeProblem problem;
  int64_t column_blocks;
  int64_t row_blocks;
  int64_t slice_count;
  int slices;
  uint32_t* maxima;  // One for each slice. Null if blocks are not cut.
  bool measures_only;
};

// Every so many runs of a block.
class Slice {
 public:
  RL_DEVICE Slice(const SlicesParams& params, int64_t index)
      : problem_(params.problem), slices_(params.slices), part_(static_cast<int>(index % params.slices)) {
    const int64_t block = index / params.slices;
    block_column_ = block % params.column_blocks;
    block_row_ = block / params.column_blocks % params.row_blocks;
    batch_ = problem_.batch_sizes.at(block / params.column_blocks / params.row_blocks);
  }

  RL_DEVICE int part() const { return part_; }

  template <class Use>
  RL_DEVICE void sweep(Use&& use) const {
    const Operand& target = problem_.quantized;
    const int64_t first_column = block_column_ * target.block_columns;
    const int64_t runs_per_row = ceil_div(end_column() - first_column, kVectorLength);
    const int64_t runs = runs_per_row * min(problem_.rows - first_row(), target.block_rows);
    for (int64_t i = int64_t{part_} * kThreads + threadIdx.x; i < runs; i += int64_t{slices_} * kThreads) {
      const int64_t column = first_column + i % runs_per_row * kVectorLength;
      const VectorSpan run{batch_, first_row() + i / runs_per_row, column, run_length(column, end_column())};
      Values values;
      load_vector(problem_.plain, run, values);
      use(run, values);
    }
  }

  RL_DEVICE BlockScale settle_scale(uint32_t most) const {
    const BlockScale block = problem_.rule.choose(most, problem_.quantized.global(batch_, first_row()));
    if (part_ == 0 && threadIdx.x == 0)
      store_scale(problem_.quantized, batch_, block_row_, block_column_, end_column() == problem_.columns,
                  block);
    return block;
  }

 private:
  RL_DEVICE int64_t first_row() const { return block_row_ * problem_.quantized.block_rows; }
  RL_DEVICE int64_t end_column() const {
    return min(problem_.columns, (block_column_ + 1) * problem_.quantized.block_columns);
  }

  const QuantizeProblem& problem_;
  int slices_;
  int part_;
  BatchIndex batch_;
  int64_t block_row_;
  int64_t block_column_;
};

RL_DEVICE uint32_t largest_in_thread_block(uint32_t own) {
  constexpr int kWarps = kThreads / 32;
  __shared__ uint32_t by_warp[kWarps];
  const uint32_t in_warp = __reduce_max_sync(kWholeWarp, own);
  __syncthreads();
  if (ptx::lane_index() == 0) by_warp[threadIdx.x / 32] = in_warp;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, by_warp[threadIdx.x % kWarps]);
}

__global__ void __launch_bounds__(kThreads) quantize_in_slices(const __grid_constant__ SlicesParams params) {
  const Operand& target = params.problem.quantized;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t index = blockIdx.x; index < params.slice_count; index += gridDim.x) {
    const Slice slice(params, index);
    uint32_t most = 0;
    if (params.maxima == nullptr || params.measures_only) {
      slice.sweep(
          [&](const VectorSpan&, const Values& values) { most = max(most, largest_magnitude(values)); });
    } else {
      for (auto part = static_cast<int>(threadIdx.x); part < params.slices; part += kThreads)
        most = max(most, params.maxima[index - slice.part() + part]);
    }
    most = largest_in_thread_block(most);
    if (params.measures_only) {
      if (threadIdx.x == 0) params.maxima[index] = most;
      continue;
    }
    const BlockScale block = slice.settle_scale(most);
    if (target.values.present())
      slice.sweep([&](const VectorSpan& run, Values& values) { encode(target, run, values, block); });
  }
}

}  // namespace

void launch_quantize(const Queue& queue, const QuantizeProblem& problem, const GpuQuantizePlan& plan,
                     std::byte* workspace) {
  if (plan.lanes_per_block != 0) {
    const auto divisor = [](int64_t size) { return FastDivisor(static_cast<int>(size)); };
    const int runs = static_cast<int>(problem.block_count()) * plan.lanes_per_block;
    const bool dense = problem.plain.column_stride == 1 && problem.plain.row_stride == problem.columns &&
                       int64_t{runs} * kVectorLength == problem.rows * problem.columns;
    const WarpBlocksParams params{problem,
                                  divisor(plan.lanes_per_block),
                                  divisor(problem.column_blocks()),
                                  divisor(problem.rows),
                                  divisor(problem.batch_sizes.inner),
                                  runs,
                                  dense ? runs - kPrefetchRuns : 0};
    return launch(queue, reinterpret_cast<const void*>(&quantize_in_warps),
                  {looping_grid(ceil_div(params.run_count, kThreads), queue.gpu, plan.sm_limit), kThreads},
                  &params);
  }
  SlicesParams params{problem,
                      problem.column_blocks(),
                      problem.row_blocks(),
                      problem.block_count() * plan.slices,
                      plan.slices,
                      plan.slices > 1 ? reinterpret_cast<uint32_t*>(workspace) : nullptr};
  for (const bool measures_only : {true, false}) {
    if (measures_only && params.maxima == nullptr) continue;
    params.measures_only = measures_only;
    launch(queue, reinterpret_cast<const void*>(&quantize_in_slices),
           {looping_grid(params.slice_count, queue.gpu, plan.sm_limit), kThreads}, &params);
  }
}

}  // namespace ridgeline::gpu
