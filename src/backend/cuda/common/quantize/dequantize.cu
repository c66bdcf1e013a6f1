// The kernel that dequantises a matrix, or converts a plain one to another type.
#include "backend/cuda/common/quantize/dequantize.h"

#include <bit>

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/common/runtime/registry.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorLength = 8;
// A block takes a patch of the matrix, of which each thread takes a vector in this many rows.
constexpr int kOwnRows = 4;

using Values = float[kVectorLength];

struct DequantizeParams {
  DequantizeProblem problem;
  int row_shift;  // A patch's row has 2^row_shift threads.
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

// Converts E4M3 with one scale for the matrix, as attention's V has, with all of the thread's loads in
// flight.
RL_DEVICE void convert_e4m3_rows(const DequantizeProblem& problem, VectorSpan span, int row_step) {
  const Operand& source = problem.quantized;
  const std::byte* first = source.values.address(span.batch, span.row, span.column);
  Words<kVectorLength> codes[kOwnRows] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    if (span.row + i * row_step < problem.rows)
      codes[i] = read_at<Words<kVectorLength>>(first + i * row_step * source.values.row_stride);
  }
  const float scale = source.block_scale(span.batch, 0, 0);
#pragma unroll
  for (int i = 0; i < kOwnRows && span.row < problem.rows; ++i, span.row += row_step) {
    Values values;
    upcast_four<E4m3>(codes[i].words[0], &values[0]);
    upcast_four<E4m3>(codes[i].words[1], &values[4]);
#pragma unroll
    for (float& value : values) value *= scale;
    store_vector(problem.plain, span, values);
  }
}

bool has_whole_e4m3_vectors(const DequantizeProblem& problem) {
  const Operand& source = problem.quantized;
  const Matrix& values = source.values;
  const int64_t offsets = problem.columns | values.row_stride | values.batch_strides.outer |
                          values.batch_strides.inner |
                          static_cast<int64_t>(reinterpret_cast<uintptr_t>(values.data));
  return values.dtype == Dtype::kFloat8E4m3 && values.column_stride == 1 && offsets % kVectorLength == 0 &&
         source.quantized() && source.block_rows == kWholeAxis && source.block_columns == kWholeAxis &&
         !source.global_scale.present();
}

template <bool kWholeE4m3Vectors>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ DequantizeParams params) {
  const DequantizeProblem& problem = params.problem;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t patch = blockIdx.x; patch < params.patch_count; patch += gridDim.x) {
    const int64_t patch_row = patch / params.column_patches;
    const int row_step = kThreads >> params.row_shift;
    const int64_t first_row = patch_row % params.row_patches * kOwnRows * row_step;
    const int64_t column =
        ((patch % params.column_patches << params.row_shift) + threadIdx.x % (1U << params.row_shift)) *
        kVectorLength;
    if (column >= problem.columns) continue;
    VectorSpan span{problem.batch_sizes.at(patch_row / params.row_patches),
                    first_row + (threadIdx.x >> params.row_shift), column,
                    static_cast<int>(min(problem.columns - column, int64_t{kVectorLength}))};
    if constexpr (kWholeE4m3Vectors) {
      convert_e4m3_rows(problem, span, row_step);
    } else {
#pragma unroll 1
      for (; span.row < min(problem.rows, first_row + int64_t{kOwnRows} * row_step); span.row += row_step)
        convert(problem, span);
    }
  }
}

}  // namespace

void launch_dequantize(const Queue& queue, const DequantizeProblem& problem, int sm_limit) {
  const int64_t vectors = ceil_div(problem.columns, kVectorLength);
  const int row_shift = std::countr_zero(std::bit_ceil(static_cast<unsigned>(smaller(vectors, int64_t{32}))));
  DequantizeParams params{problem, row_shift, ceil_div(vectors, 1 << row_shift),
                          ceil_div(problem.rows, kOwnRows * kThreads >> row_shift)};
  params.patch_count = params.column_patches * params.row_patches * problem.batch_count();
  launch(
      queue,
      reinterpret_cast<const void*>(has_whole_e4m3_vectors(problem) ? &dequantize<true> : &dequantize<false>),
      {looping_grid(params.patch_count, queue.gpu, sm_limit), kThreads}, &params);
}

const Registration kDequantizeKernel(simple_kernel<DequantizeProblem, launch_dequantize>("dequantize"));

}  // namespace ridgeline::gpu
