#include "backend/cuda/plan/moe/gpu_plan.h"

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline {

bool gpu_fuses_few_slots(const FewSlotsProblem& problem, const Gpu& gpu, const Options& options) {
  constexpr int64_t kLongestAxis = 1 << 24;
  const int64_t width = problem.combine.columns;
  const auto suits = [](const Operand& weight, int64_t rows, int64_t k) {
    return weight.values.dtype == Dtype::kFloat8E4m3 && weight.scales.dtype == Dtype::kFloat32 &&
           !weight.global_scale.present() &&
           (weight.block_columns == kFp8StageK || weight.block_columns >= k) && k % kFp8StageK == 0 &&
           k <= kLongestAxis && tma_addressable(weight.values, rows, k);
  };
  // It adds in another order than the grouped GEMMs, and its grids cover the whole chip.
  return gpu.hopper && options.kernel.empty() && !options.batch_invariant &&
         usable_sms(gpu, options.num_sms) == gpu.sm_count &&
         problem.combine.routing.top_k <= kMostFewSlotsChoices && problem.epilogue.activation.gated() &&
         suits(problem.gate, problem.hidden, width) && suits(problem.up, problem.hidden, width) &&
         suits(problem.down, width, problem.hidden);
}

GpuFewSlotsPlan plan_gpu_few_slots(const FewSlotsProblem& problem, const Gpu& gpu,
                                   const Options& /*options*/) {
  const int64_t values = problem.combine.routing.slots() * problem.hidden;
  return {.workspace_bytes = static_cast<size_t>(values) * sizeof(float),
          .prefetches = 3 * values * problem.combine.columns <= gpu.l2_bytes};
}

}  // namespace ridgeline
