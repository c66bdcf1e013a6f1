#include "backend/cuda/plan/gemm/few_rows.h"

namespace ridgeline {

std::optional<StripPlan> few_rows_plan(const NormalizedGemmProblem& problem, const Gpu& gpu,
                                       const Options& options) {
  const GemmProblem& gemm = problem.gemm;
  const Dtype dtype = gemm.a.values.dtype;
  const auto suits = [&](const Matrix& matrix, int64_t rows) {
    return suits_strips(matrix, dtype, rows, gemm.k);
  };
  if (gemm.m > kMostStripInputs || gemm.batch_count() > 1 || gemm.groups.present() || gemm.a_has_windows ||
      !gemm.b.pdl_safe || gemm.epilogue.relu_after_residual || gemm.epilogue.scale.present() ||
      !suits(gemm.a.values, gemm.m) || !suits(gemm.b.values, gemm.n) ||
      (gemm.gated() && !suits(gemm.b_up.values, gemm.n)))
    return std::nullopt;
  // The norm's weight is applied before its factor, which could overflow in float16.
  if (problem.norm.present() && (dtype != Dtype::kBfloat16 || !suits(problem.norm, 1))) return std::nullopt;
  if (!options.kernel.empty() && options.kernel != kFewRowsName) return std::nullopt;
  const auto rows = static_cast<int>(gemm.m);
  return plan_strips({ceil_div(gemm.n, kRowsInStrip), gemm.gated() ? 2 : 1, gemm.k, rows, rows}, gpu,
                     options);
}

}  // namespace ridgeline
