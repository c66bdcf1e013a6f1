#include "backend/cuda/plan/gemm/tma_layout.h"

#include <cstdlib>

#include "backend/plan.h"
#include "problem/gemm/problem.h"

namespace ridgeline {
namespace {

constexpr int kTmaAlignment = 16;
static_assert(kPlannedAlignment % kTmaAlignment == 0);
constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;

// wgmma transposes 16-bit types only.
bool transposable(Dtype dtype) { return size_of(dtype) == 2; }

}  // namespace

bool tma_addressable(const Matrix& matrix, int64_t rows, int64_t columns) {
  const auto legal = [&](int64_t stride) {
    const int64_t bytes = stride * size_of(matrix.dtype);
    return bytes >= 0 && bytes < kTmaStrideLimit && bytes % kTmaAlignment == 0;
  };
  return reinterpret_cast<uintptr_t>(matrix.data) % kTmaAlignment == 0 &&
         (columns == 1 || matrix.column_stride == 1) && (rows == 1 || matrix.row_stride != 0) &&
         legal(matrix.row_stride) && legal(matrix.batch_strides.outer) && legal(matrix.batch_strides.inner);
}

std::optional<Major> tma_major(const Matrix& operand, int64_t rows, int64_t k) {
  if (tma_addressable(operand, rows, k)) return Major::kK;
  if (transposable(operand.dtype) && tma_addressable(operand.transposed(), k, rows)) return Major::kMn;
  return std::nullopt;
}

Repacked repacked_layout(const Matrix& operand, int64_t rows, int64_t k, BatchIndex batch_sizes) {
  // Keeping the source's fast axis makes the copy coalesced on both sides.
  const bool mn_major = transposable(operand.dtype) && operand.row_stride != 0 &&
                        std::abs(operand.row_stride) < std::abs(operand.column_stride);
  const int64_t pitch = round_up(mn_major ? rows : k, kStageKBytes / size_of(operand.dtype));
  const int64_t elements = pitch * (mn_major ? k : rows);
  const BatchIndex sizes{operand.batch_strides.outer == 0 ? 1 : batch_sizes.outer,
                         operand.batch_strides.inner == 0 ? 1 : batch_sizes.inner};
  const Matrix matrix{
      .dtype = operand.dtype,
      .row_stride = mn_major ? 1 : pitch,
      .column_stride = mn_major ? pitch : 1,
      .batch_strides = {sizes.outer == 1 ? 0 : elements * sizes.inner, sizes.inner == 1 ? 0 : elements}};
  const auto bytes = static_cast<size_t>(elements * sizes.outer * sizes.inner * size_of(operand.dtype));
  return {matrix, mn_major ? Major::kMn : Major::kK, sizes, round_up(bytes, kWorkspaceAlignment)};
}

}  // namespace ridgeline
