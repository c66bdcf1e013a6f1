#include "plan/gemm/weight_form.h"

#include <cstdlib>
#include <limits>

#include "plan/gemm/tma_layout.h"

namespace ridgeline {
namespace {

// Whether a swapped tile can apply the operand's scales to runs of `depth` values. Only kFp4By16 takes E4M3
// scales, and it takes no others. A matrix's scales are found by 32-bit offsets.
bool scales_suit(const Operand& operand, int64_t rows, int64_t k, int depth) {
  const Matrix& scales = operand.scales;
  const bool by_16 = depth == scale_depth(WeightForm::kFp4By16);
  if ((scales.dtype == Dtype::kFloat8E4m3) != by_16 || scales.dtype == Dtype::kFloat16) return false;
  if (scales.dtype == Dtype::kInt32 && operand.packs_rows) return false;
  if (operand.block_columns < k && operand.block_columns % depth != 0) return false;
  const int64_t span = std::abs(scales.row_stride) * ((rows - 1) / operand.block_rows) +
                       std::abs(scales.column_stride) * ((k - 1) / operand.block_columns);
  return span < std::numeric_limits<int>::max() / size_of(scales.dtype);
}

}  // namespace

WeightForm weight_form(const GemmProblem& problem) {
  using enum WeightForm;
  const Operand& a = problem.a;
  const Operand& b = problem.b;
  const int64_t b_rows = problem.gated() ? 2 * problem.n : problem.n;
  const auto is_k_major = [&](int64_t bytes) {
    return tma_addressable(b.values, problem.n, bytes) &&
           (!problem.gated() || tma_addressable(problem.b_up.values, problem.n, bytes));
  };
  const bool half = size_of(a.values.dtype) == 2;
  const bool fp8 = a.values.dtype == Dtype::kFloat8E4m3 &&
                   scales_suit(a, problem.m, problem.k, kFp8StageDepth) && !a.global_scale.present();
  if (!half && !fp8) return kNone;

  if (b.values.dtype == Dtype::kFloat4Pair && !b.packs_rows && is_k_major(problem.k / 2)) {
    if (scales_suit(b, b_rows, problem.k, scale_depth(kFp4))) return kFp4;
    if (scales_suit(b, b_rows, problem.k, scale_depth(kFp4By16))) return kFp4By16;
  }
  if (b.values.dtype != Dtype::kFloat8E4m3 || !scales_suit(b, b_rows, problem.k, scale_depth(kFp8)))
    return kNone;
  if (is_k_major(problem.k)) return half ? kFp8 : kNone;
  // Scaled tiles apply a global scale earlier, and the two families must give the same bits.
  const bool transposed = fp8 && !problem.gated() && !b.global_scale.present() &&
                          tma_addressable(b.values.transposed(), problem.k, problem.n);
  return transposed ? kFp8Transposed : kNone;
}

}  // namespace ridgeline
