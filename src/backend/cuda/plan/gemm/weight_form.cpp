#include "backend/cuda/plan/gemm/weight_form.h"

#include <cstdlib>
#include <limits>
#include <numeric>

#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline {
namespace {

constexpr int kWordBytes = 4;

// Whether a swapped tile can copy the operand's scales in words, and apply them to scale blocks of `block_k`
// values.
bool scales_suit(const Operand& operand, int64_t k, int block_k) {
  const Matrix& scales = operand.scales;
  if (operand.block_columns < k && operand.block_columns % block_k != 0) return false;
  if (scales.dtype == Dtype::kInt32 && operand.packs_rows) return false;
  if (size_of(scales.dtype) < kWordBytes && operand.block_columns < k && scales.column_stride != 1)
    return false;
  // Steps are 32-bit, and so is the offset of a scale in its row.
  constexpr int64_t kLimit = std::numeric_limits<int>::max() / 2 / kWordBytes;
  return std::abs(scales.row_stride) < kLimit &&
         std::abs(scales.column_stride) < kLimit / ceil_div(k, block_k);
}

// FP4's kernels step through a row's scales by whole words.
bool stages_take_whole_words(const Operand& b, int64_t k, WeightForm form) {
  const int64_t k_in_stage = stage_k(b.values.dtype, form);
  return !is_fp4(form) || b.block_columns >= k ||
         (k_in_stage % b.block_columns == 0 &&
          k_in_stage / b.block_columns * scale_bytes(b.scales.dtype) % kWordBytes == 0);
}

// The form that B's values and scales would allow, whatever A's scales are.
WeightForm form_of_b(const GemmProblem& problem, bool half) {
  using enum WeightForm;
  const Operand& b = problem.b;
  const bool e4m3_scales = b.scales.dtype == Dtype::kFloat8E4m3;
  if (b.values.dtype == Dtype::kFloat4Pair) {
    if (b.packs_rows || !has_k_major_weights(problem)) return kNone;
    return e4m3_scales ? kFp4By16 : kFp4;
  }
  if (b.values.dtype != Dtype::kFloat8E4m3 || e4m3_scales) return kNone;
  if (has_k_major_weights(problem)) return half ? kFp8 : kNone;
  // Scaled tiles apply a global scale earlier, and the two families must give the same bits.
  const bool transposed = !half && !problem.gated() && !b.global_scale.present() &&
                          tma_addressable(b.values.transposed(), problem.k, problem.n);
  return transposed ? kFp8Transposed : kNone;
}

}  // namespace

bool has_k_major_weights(const GemmProblem& problem) {
  const int64_t bytes = problem.k * bits_of(problem.b.values.dtype) / 8;
  return tma_addressable(problem.b.values, problem.n, bytes) &&
         (!problem.gated() || tma_addressable(problem.b_up.values, problem.n, bytes));
}

bool suits_fp8_input(const GemmProblem& problem) {
  const Operand& a = problem.a;
  return a.values.dtype == Dtype::kFloat8E4m3 && a.quantized() && a.scales.dtype == Dtype::kFloat32 &&
         !a.global_scale.present() && scales_suit(a, problem.k, kFp8StageK);
}

WeightForm weight_form(const GemmProblem& problem) {
  const Operand& b = problem.b;
  const bool half = size_of(problem.a.values.dtype) == 2;
  const WeightForm form = form_of_b(problem, half);
  if (form == WeightForm::kNone) return form;
  const bool a_suits = half || suits_fp8_input(problem);
  const bool b_suits = b.scales.dtype != Dtype::kFloat16 && scales_suit(b, problem.k, scale_block_k(form)) &&
                       stages_take_whole_words(b, problem.k, form);
  return a_suits && b_suits ? form : WeightForm::kNone;
}

uint8_t rows_per_scale(const Operand& b, const Operand& b_up) {
  if (b.global_scale.present() && b.global_scale.row_stride != 0) return 1;
  if (!b.quantized() || b.scales.row_stride == 0) return kMaxRowsPerScale;
  // Interleaved halves start less than a step after a block's edge.
  if (b.block_rows % b.row_step != 0) return 1;
  const int64_t edges =
      kMaxRowsPerScale | b.block_rows / b.row_step | b.first_row / b.row_step | b_up.first_row / b.row_step;
  return static_cast<uint8_t>(edges & -edges);
}

uint8_t scale_words(const Operand& b, int64_t k, WeightForm form) {
  const int k_in_stage = stage_k(Dtype::kFloat8E4m3, form);
  if (b.block_columns >= k || !is_fp4(form)) return 1;
  const auto bytes = static_cast<int>(k_in_stage / b.block_columns) * scale_bytes(b.scales.dtype);
  // A row's first scale lies at a multiple of this.
  const int64_t starts = reinterpret_cast<intptr_t>(b.scales.data) |
                         (b.scales.row_stride | b.scales.batch_strides.outer | b.scales.batch_strides.inner) *
                             size_of(b.scales.dtype);
  return static_cast<uint8_t>(
      ceil_div(bytes + kWordBytes - std::gcd(starts, int64_t{kWordBytes}), kWordBytes));
}

}  // namespace ridgeline
