#include "backend/cuda/plan/gemm/mixed_route.h"

#include <bit>

#include "backend/cuda/plan/gemm/weight_form.h"
#include "backend/plan.h"

namespace ridgeline {
namespace {

constexpr int kTmaUnitBytes = 16;
constexpr int64_t kLongestGroup = int64_t{1} << 31;

// The longest power of two that divides the length of B's scale blocks.
int64_t group_length(const GemmProblem& problem) {
  const int64_t block = problem.b.block_columns;
  return block >= problem.k ? kLongestGroup : block & -block;
}

Dtype scale_dtype(const GemmProblem& problem, const GemmShape& shape) {
  if (shape.weight_form == WeightForm::kFp4) return Dtype::kFloat8E8m0;
  return is_float8(shape.dtype) ? problem.b.scales.dtype : shape.dtype;
}

}  // namespace

std::optional<MixedRoute> mixed_route(const GemmProblem& problem) {
  const Operand& b = problem.b;
  const Dtype input = problem.a.values.dtype;
  const bool mxfp4 = b.values.dtype == Dtype::kFloat4Pair && !b.global_scale.present() &&
                     (b.scales.dtype == Dtype::kFloat8E8m0 || b.scales.dtype == Dtype::kInt32);
  if ((!mxfp4 && !is_integer(b.values.dtype)) || b.pairs_rows() || input == Dtype::kFloat32 ||
      group_length(problem) < kUpcastK || !has_k_major_weights(problem))
    return std::nullopt;
  if (mxfp4) {
    const bool suits = input == Dtype::kBfloat16 || suits_fp8_input(problem);
    return suits ? std::optional(MixedRoute{WeightForm::kFp4, {input}}) : std::nullopt;
  }
  const WeightForm form = is_pair(b.values.dtype) ? WeightForm::kInt4 : WeightForm::kInt8;
  const bool in_fp8 = form == WeightForm::kInt4 && !b.zeros.present() &&
                      group_length(problem) >= kFp8StageK && suits_fp8_input(problem);
  if (is_plain(input) || in_fp8) return MixedRoute{form, {input}};
  return MixedRoute{form, {Dtype::kBfloat16, Staging::kDequantize}};
}

bool describe_weight_scales(const GemmProblem& problem, GemmShape& shape) {
  const Operand& b = problem.b;
  const int64_t group = group_length(problem);
  shape.b_group_shift = static_cast<uint8_t>(std::countr_zero(static_cast<uint64_t>(group / kUpcastK)));
  shape.b_scale_bytes = static_cast<uint8_t>(size_of(scale_dtype(problem, shape)));
  shape.b_has_zeros = b.zeros.present();
  shape.a_scales_by_block = is_float8(shape.dtype) && problem.a.block_columns < problem.k;

  const auto is_addressable = [&](const Matrix& matrix) {
    const int64_t rows = problem.n * (problem.gated() ? 2 : 1);
    if (shape.weight_form == WeightForm::kFp4 && matrix.present())
      return tma_addressable(matrix, rows, ceil_div(problem.k, group));
    return !matrix.present() || tma_addressable(matrix.transposed(), ceil_div(problem.k, group), rows);
  };
  // A box must start at a whole unit. Interleaved halves share theirs.
  const bool halves_align = shape.weight_form == WeightForm::kFp4 || b.row_step > 1 ||
                            (b.first_row | problem.b_up.first_row) % kTmaUnitBytes == 0;
  return b.block_rows == 1 && (b.block_columns == group || b.block_columns >= problem.k) && halves_align &&
         b.scales.dtype == scale_dtype(problem, shape) && is_addressable(b.scales) && is_addressable(b.zeros);
}

StagedScales staged_scales(const GemmProblem& problem, const GemmShape& shape) {
  const Operand& b = problem.b;
  const int64_t group = group_length(problem);
  const int64_t groups = ceil_div(problem.k, group);
  const int64_t half_rows = round_up(problem.n, kTmaUnitBytes);
  const int64_t rows = half_rows * (problem.gated() ? 2 : 1);
  const auto varies = [&](int64_t BatchIndex::* axis) {
    return b.scales.batch_strides.*axis != 0 || b.zeros.batch_strides.*axis != 0;
  };
  const BatchIndex sizes{varies(&BatchIndex::outer) ? problem.batch_sizes.outer : 1,
                         varies(&BatchIndex::inner) ? problem.batch_sizes.inner : 1};
  const bool by_k = shape.weight_form == WeightForm::kFp4;
  const int64_t pitch = by_k ? round_up(groups, kFp4ScaleRun) : groups;
  const auto matrix_of = [&](Dtype dtype) {
    return Matrix{nullptr,
                  dtype,
                  by_k ? pitch : 1,
                  by_k ? 1 : rows,
                  {sizes.outer == 1 ? 0 : rows * pitch * sizes.inner, sizes.inner == 1 ? 0 : rows * pitch}};
  };
  const auto bytes_of = [&](int size) {
    return round_up(static_cast<size_t>(rows * pitch * sizes.outer * sizes.inner * size),
                    kWorkspaceAlignment);
  };
  const Dtype dtype = scale_dtype(problem, shape);
  return {.scales = matrix_of(dtype),
          .zeros = matrix_of(Dtype::kUint8),
          .block_columns = groups == 1 ? kWholeAxis : group,
          .groups = groups,
          .half_rows = half_rows,
          .batch_sizes = sizes,
          .scale_bytes = bytes_of(size_of(dtype)),
          .zero_bytes = b.zeros.present() ? bytes_of(1) : 0};
}

GemmProblem with_staged_scales(GemmProblem problem, const StagedScales& staged, std::byte* workspace) {
  const auto place = [&](Operand& half, int64_t first_row) {
    half.scales = staged.scales;
    half.scales.data = workspace;
    if (half.zeros.present()) {
      half.zeros = staged.zeros;
      half.zeros.data = workspace + staged.scale_bytes;
    }
    half.block_rows = half.row_step = 1;
    half.block_columns = staged.block_columns;
    half.first_row = first_row;
  };
  place(problem.b, 0);
  if (problem.gated()) place(problem.b_up, staged.half_rows);
  return problem;
}

}  // namespace ridgeline
