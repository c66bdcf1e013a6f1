// Chooses whether, and how, a GEMM of a few rows runs as strips.
#pragma once

#include <optional>

#include "backend/cuda/plan/gemm/strips.h"
#include "backend/plan.h"
#include "problem/gemm/normalized_problem.h"

namespace ridgeline {

inline constexpr std::string_view kFewRowsName = "few rows";

// Empty unless the kernel can run the problem, and is the fastest way. The problem's norm may be absent.
std::optional<StripPlan> few_rows_plan(const NormalizedGemmProblem& problem, const Gpu& gpu,
                                       const Options& options);

inline bool gpu_fuses(const NormalizedGemmProblem& problem, const Gpu& gpu, const Options& options) {
  return few_rows_plan(problem, gpu, options).has_value();
}

}  // namespace ridgeline
