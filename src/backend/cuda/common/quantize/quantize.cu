// The kernels that quantise a matrix: they find each scale block's largest magnitude, and then round its
// values.
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/common/quantize/whole_rows.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/plan/quantize/gpu_plan.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = kQuantizeThreads;
constexpr int kVectorLength = kQuantizeVectorLength;
constexpr uint32_t kWholeWarp = 0xffffffffU;

using Values = float[kVectorLength];

RL_DEVICE int span_length(int64_t column, int64_t end) {
  return static_cast<int>(min(end - column, int64_t{kVectorLength}));
}

RL_DEVICE uint32_t largest_magnitude(const Values& values) {
  uint32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = max(amax, magnitude_bits(value));
  return amax;
}

RL_DEVICE void encode(const Operand& target, const VectorSpan& span, Values& values,
                      const BlockScale& block) {
  std::byte* address = target.value_slot(span.batch, span.row, span.column).address;
#pragma unroll
  for (float& value : values) value = block.valid() ? value * block.multiplier : 0.0F;
  visit_narrow(target.values.dtype, [&](auto format) {
    constexpr int kBits = kCodeBits<decltype(format)>;
    constexpr int kBytes = kVectorLength * kBits / 8;
    Words<kBytes> codes{};
#pragma unroll
    for (int i = 0; i < kVectorLength; i += 4)
      codes.words[i * kBits / 32] |= round_four<decltype(format)>(&values[i]) << i * kBits % 32;
    if (span.length == kVectorLength && holds_vector<Words<kBytes>>(target.values, address))
      return write_at(address, codes);
#pragma unroll
    for (int i = 0; i < kBytes; ++i, address += target.values.column_stride) {
      if (i * 8 < span.length * kBits)
        write_at(address, static_cast<uint8_t>(codes.words[i / 4] >> i % 4 * 8));
    }
  });
}

// The resident threads' own loads are too few to keep the memory busy, so each also prefetches the vector
// that lies this far ahead.
constexpr int kPrefetchVectors = 1 << 17;

struct WarpBlocksParams {
  QuantizeProblem problem;
  FastDivisor lanes;
  FastDivisor column_blocks;
  FastDivisor rows;
  FastDivisor batch_inner;
  int vector_count;
  // The number of leading vectors that have kPrefetchVectors more after them in memory.
  int prefetching_vectors;
};

__global__ void __launch_bounds__(kThreads)
    quantize_in_warps(const __grid_constant__ WarpBlocksParams params) {
  const QuantizeProblem& problem = params.problem;
  const Operand& target = problem.quantized;
  for (int first = static_cast<int>(blockIdx.x) * kThreads; first < params.vector_count;
       first += static_cast<int>(gridDim.x) * kThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    const auto [block_index, lane] = params.lanes.divide(index);
    const auto [all_rows, block_column] = params.column_blocks.divide(block_index);
    const auto [matrix, row] = params.rows.divide(all_rows);
    const auto [outer, inner] = params.batch_inner.divide(matrix);
    const int64_t column = (int64_t{block_column} * params.lanes.divisor() + lane) * kVectorLength;
    const VectorSpan span{
        {outer, inner}, row, column, index < params.vector_count ? span_length(column, problem.columns) : 0};

    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    Values values;
    if (index < params.prefetching_vectors)
      ptx::prefetch(problem.plain.data +
                    int64_t{index + kPrefetchVectors} * kVectorLength * size_of(problem.plain.dtype));
    load_vector(problem.plain, span, values);
    uint32_t amax = largest_magnitude(values);
#pragma unroll 1
    for (int distance = 1; distance < params.lanes.divisor(); distance *= 2)
      amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
    if (span.length <= 0) continue;
    const BlockScale block = problem.rule.choose(amax, target.global(span.batch, row));
    if (lane == 0)
      store_scale(target, span.batch, row, block_column, block_column + 1 == params.column_blocks.divisor(),
                  block);
    encode(target, span, values, block);
  }
}

struct SlicesParams {
  QuantizeProblem problem;
  int64_t column_blocks;
  int64_t row_blocks;
  int64_t slice_count;
  int slices;
  uint32_t* maxima;  // Each slice's largest magnitude, or null if no scale depends on several slices.
  bool measures_only;
};

// One thread block's interleaved share of the vectors in a scale block.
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
    const int64_t vectors_per_row = ceil_div(end_column() - first_column, kVectorLength);
    if (vectors_per_row <= 0) return;
    // Stepping with a carry saves a 64-bit division for each vector.
    const int64_t end_row = first_row() + min(problem_.rows - first_row(), target.block_rows);
    const int64_t first = int64_t{part_} * kThreads + threadIdx.x;
    const int64_t row_step = int64_t{slices_} * kThreads / vectors_per_row;
    const int64_t vector_step = int64_t{slices_} * kThreads % vectors_per_row;
    for (int64_t row = first_row() + first / vectors_per_row, vector = first % vectors_per_row;
         row < end_row;) {
      const int64_t column = first_column + vector * kVectorLength;
      const VectorSpan span{batch_, row, column, span_length(column, end_column())};
      vector += vector_step;
      row += row_step + (vector >= vectors_per_row ? 1 : 0);
      if (vector >= vectors_per_row) vector -= vectors_per_row;
      Values values;
      load_vector(problem_.plain, span, values);
      use(span, values);
    }
  }

  RL_DEVICE BlockScale choose_scale(uint32_t amax) const {
    const BlockScale block = problem_.scale_for(amax, problem_.quantized.global(batch_, first_row()));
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
    uint32_t amax = 0;
    if (params.maxima != nullptr && !params.measures_only) {
      for (auto part = static_cast<int>(threadIdx.x); part < params.slices; part += kThreads)
        amax = max(amax, params.maxima[index - slice.part() + part]);
    } else if (!params.problem.given_scale.present()) {
      slice.sweep(
          [&](const VectorSpan&, const Values& values) { amax = max(amax, largest_magnitude(values)); });
    }
    amax = largest_in_thread_block(amax);
    if (params.measures_only) {
      if (threadIdx.x == 0) params.maxima[index] = amax;
      continue;
    }
    const BlockScale block = slice.choose_scale(amax);
    if (target.values.present())
      slice.sweep([&](const VectorSpan& span, Values& values) { encode(target, span, values, block); });
  }
}

void launch_quantize(const Queue& queue, const QuantizeProblem& problem, const GpuQuantizePlan& plan,
                     std::byte* workspace) {
  if (plan.row_team != 0) return launch_quantize_rows(queue, problem, plan);
  if (plan.lanes_per_block != 0) {
    const auto divisor = [](int64_t size) { return FastDivisor(static_cast<int>(size)); };
    const int vectors = static_cast<int>(problem.block_count()) * plan.lanes_per_block;
    const bool dense = problem.plain.column_stride == 1 && problem.plain.row_stride == problem.columns &&
                       int64_t{vectors} * kVectorLength == problem.rows * problem.columns;
    const WarpBlocksParams params{problem,
                                  divisor(plan.lanes_per_block),
                                  divisor(problem.column_blocks()),
                                  divisor(problem.rows),
                                  divisor(problem.batch_sizes.inner),
                                  vectors,
                                  dense ? vectors - kPrefetchVectors : 0};
    return launch(queue, reinterpret_cast<const void*>(&quantize_in_warps),
                  {looping_grid(ceil_div(params.vector_count, kThreads), queue.gpu, plan.sm_limit), kThreads},
                  &params);
  }
  SlicesParams params{problem,
                      problem.column_blocks(),
                      problem.row_blocks(),
                      problem.block_count() * plan.slices,
                      plan.slices,
                      plan.workspace_bytes > 0 ? reinterpret_cast<uint32_t*>(workspace) : nullptr};
  for (const bool measures_only : {true, false}) {
    if (measures_only && params.maxima == nullptr) continue;
    params.measures_only = measures_only;
    launch(queue, reinterpret_cast<const void*>(&quantize_in_slices),
           {looping_grid(params.slice_count, queue.gpu, plan.sm_limit), kThreads}, &params);
  }
}

const Registration kQuantizeKernel(
    planned_kernel<QuantizeProblem, GpuQuantizePlan, plan_gpu_quantize, launch_quantize>("quantize"));

}  // namespace
}  // namespace ridgeline::gpu
