// The kernel that dequantises a matrix, or converts a plain one to another type.
#include "backend/cuda/common/quantize/dequantize.h"

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/common/runtime/registry.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorLength = 8;
// A block takes a patch of the matrix, and each of its warps takes one row at a time.
constexpr int kWarps = kThreads / 32;
constexpr int kPatchColumns = 32 * kVectorLength;
constexpr int kPatchRows = 4 * kWarps;

using Values = float[kVectorLength];

struct DequantizeParams {
  DequantizeProblem problem;
  int64_t column_patches;
  int64_t row_patches;
  int64_t patch_count;
};

RL_DEVICE bool load_vector_of_codes(const Operand& source, const VectorSpan& span, Values& values) {
  if (span.length < kVectorLength || source.pairs_rows()) return false;
  if (source.zeros.present() && source.block_columns % kVectorLength != 0) return false;
  const std::byte* address = source.value_slot(span.batch, span.row, span.column).address;
  return visit_narrow<bool>(source.values.dtype, [&](auto format) {
    constexpr int kBits = kCodeBits<decltype(format)>;
    using Vector = Words<kVectorLength * kBits / 8>;
    if (!holds_vector<Vector>(source.values, address)) return false;
    const auto codes = read_at<Vector>(address);
#pragma unroll
    for (int i = 0; i < kVectorLength; i += 4)
      upcast_four<decltype(format)>(codes.words[i * kBits / 32] >> i * kBits % 32, &values[i]);
    if constexpr (kIsInteger<decltype(format)>) {
      const float zero = source.zero(span.batch, span.row, span.column);
#pragma unroll
      for (float& value : values) value -= zero;
    }
    return true;
  });
}

// Sets values[i] = function(i) with one copy of the function's code, and without indexing registers.
template <class Function>
RL_DEVICE void fill_one_by_one(Values& values, int length, Function&& function) {
#pragma unroll 1
  for (int i = 0; i < length; ++i) {
    const float value = function(i);
#pragma unroll
    for (int j = 0; j < kVectorLength; ++j) values[j] = i == j ? value : values[j];
  }
}

RL_DEVICE void convert(const DequantizeProblem& problem, const VectorSpan& span) {
  const Operand& source = problem.quantized;
  Values values = {};
  if (is_plain(source.values.dtype)) {
    load_vector(source.values, span, values);
  } else if (!load_vector_of_codes(source, span, values)) {
    fill_one_by_one(values, span.length,
                    [&](int i) { return source.stored_value(span.batch, span.row, span.column + i); });
  }
  Values scales = {};
  const bool one_scale = !source.quantized() || source.block_columns % kVectorLength == 0;
  fill_one_by_one(scales, one_scale ? 1 : span.length,
                  [&](int i) { return source.scale(span.batch, span.row, span.column + i); });
  const float global = source.global(span.batch, span.row);
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i)
    values[i] = values[i] * (one_scale ? scales[0] : scales[i]) * global;
  store_vector(problem.plain, span, values);
}

__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ DequantizeParams params) {
  const DequantizeProblem& problem = params.problem;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t patch = blockIdx.x; patch < params.patch_count; patch += gridDim.x) {
    const int64_t patch_row = patch / params.column_patches;
    const int64_t first_row = patch_row % params.row_patches * kPatchRows;
    const int64_t column = patch % params.column_patches * kPatchColumns + ptx::lane_index() * kVectorLength;
    if (column >= problem.columns) continue;
    VectorSpan span{problem.batch_sizes.at(patch_row / params.row_patches), first_row + threadIdx.x / 32,
                    column, static_cast<int>(min(problem.columns - column, int64_t{kVectorLength}))};
#pragma unroll 1
    for (; span.row < min(problem.rows, first_row + kPatchRows); span.row += kWarps) convert(problem, span);
  }
}

}  // namespace

void launch_dequantize(const Queue& queue, const DequantizeProblem& problem, int sm_limit) {
  DequantizeParams params{problem, ceil_div(problem.columns, kPatchColumns),
                          ceil_div(problem.rows, kPatchRows)};
  params.patch_count = params.column_patches * params.row_patches * problem.batch_count();
  launch(queue, reinterpret_cast<const void*>(&dequantize),
         {looping_grid(params.patch_count, queue.gpu, sm_limit), kThreads}, &params);
}

const Registration kDequantizeKernel(simple_kernel<DequantizeProblem, launch_dequantize>("dequantize"));

}  // namespace ridgeline::gpu
