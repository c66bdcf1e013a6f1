#include "backend/cuda/plan/gemm/staging.h"

namespace ridgeline {
namespace {

// The kernel applies one scale to each stage's accumulators.
bool scales_follow_stages(const Operand& operand, int64_t k, Dtype multiplied_as) {
  return operand.block_columns >= k || operand.block_columns % (kStageKBytes / size_of(multiplied_as)) == 0;
}

// Whether every value times its scale is exact in the type `half`. bf16 has fp32's range and the eight digits
// that two E4M3 factors need; fp16 has room for FP4 under an E4M3 scale.
bool scales_apply_exactly(const Operand& operand, Dtype half) {
  if (half == Dtype::kBfloat16) return !is_plain(operand.scales.dtype);
  return operand.scales.dtype == Dtype::kFloat8E4m3 && operand.values.dtype == Dtype::kFloat4Pair;
}

std::optional<Staging> staging_as(Dtype half, const Operand& operand, int64_t k) {
  if (is_plain(operand.values.dtype)) return Staging::kInPlace;
  if (scales_apply_exactly(operand, half)) return Staging::kApplyScales;
  if (scales_follow_stages(operand, k, half)) return Staging::kUpcast;
  return std::nullopt;
}

// TF32 has fp16's digits and bf16's range.
bool exact_in_tf32(const Operand& operand) {
  if (!operand.quantized()) return operand.values.dtype != Dtype::kFloat32;
  return scales_apply_exactly(operand, Dtype::kBfloat16) && !operand.global_scale.present();
}

Staging staging_as_tf32(const Operand& operand) {
  return operand.values.dtype == Dtype::kFloat32 ? Staging::kInPlace : Staging::kDequantize;
}

}  // namespace

std::optional<Arithmetic> choose_arithmetic(const GemmProblem& problem, const Options& options,
                                            bool multiplies_fp8) {
  const Operand& a = problem.a;
  const Operand& b = problem.b;
  const auto either_is = [&](Dtype dtype) { return a.values.dtype == dtype || b.values.dtype == dtype; };
  const auto suits_fp8 = [&](const Operand& operand) {
    return operand.values.dtype == Dtype::kFloat8E4m3 &&
           scales_follow_stages(operand, problem.k, Dtype::kFloat8E4m3);
  };
  if (multiplies_fp8 && suits_fp8(a) && suits_fp8(b)) return Arithmetic{Dtype::kFloat8E4m3};
  if (!either_is(Dtype::kFloat32)) {
    const Dtype half = either_is(Dtype::kFloat16) ? Dtype::kFloat16 : Dtype::kBfloat16;
    const auto a_staging = staging_as(half, a, problem.k);
    const auto b_staging = staging_as(half, b, problem.k);
    if (a_staging && b_staging) return Arithmetic{half, *a_staging, *b_staging};
  }
  if (options.allow_tf32 || (exact_in_tf32(a) && exact_in_tf32(b)))
    return Arithmetic{Dtype::kFloat32, staging_as_tf32(a), staging_as_tf32(b)};
  return std::nullopt;
}

Operand left_to_the_kernel(Operand operand, Staging staging) {
  if (staging >= Staging::kUpcast) operand.zeros = {};
  if (staging >= Staging::kApplyScales) operand.scales = {};
  if (staging == Staging::kDequantize) operand.global_scale = {};
  return operand;
}

Operand applied_in_staging(Operand operand, Staging staging) {
  if (staging < Staging::kApplyScales) operand.scales = {};
  if (staging != Staging::kDequantize) operand.global_scale = {};
  return operand;
}

Repacked staged_layout(const Operand& operand, Staging staging, const StagedShape& shape) {
  // A stand-in for the source. The layout depends on its fast axis and on which batch axes it has.
  Matrix source = operand.values;
  source.dtype = shape.dtype;
  if (staging != Staging::kRepack || !shape.allows_mn_major) source.row_stride = 0;
  const Operand applied = applied_in_staging(operand, staging);
  for (const Matrix* factor : {&applied.scales, &applied.global_scale, &applied.zeros}) {
    source.batch_strides.outer |= factor->batch_strides.outer;
    source.batch_strides.inner |= factor->batch_strides.inner;
  }
  return repacked_layout(source, shape.rows, shape.k, shape.batch_sizes);
}

}  // namespace ridgeline
