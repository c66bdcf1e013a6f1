#include "backend/cuda/plan/moe/gpu_plan.h"

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline {
namespace {

std::optional<GpuFewSlotsPlan> plan_as_strips(const FewSlotsProblem& problem, const Gpu& gpu,
                                              const Options& options) {
  const Routing& routing = problem.combine.routing;
  const int64_t width = problem.combine.columns;
  const bool gated = problem.epilogue.activation.gated();
  const auto suits = [&](const Matrix& matrix, int64_t rows, int64_t k) {
    return suits_strips(matrix, problem.x.dtype, rows, k);
  };
  if (!options.kernel.empty() || routing.slots() > kWarpSize || !suits(problem.x, routing.tokens, width) ||
      !suits(problem.gate.values, problem.hidden, width) ||
      (gated && !suits(problem.up.values, problem.hidden, width)) ||
      !suits(problem.down.values, width, problem.hidden))
    return std::nullopt;
  // A warp routes in a stage of its pipeline.
  if (problem.route.scratch_words() * sizeof(uint32_t) > kStripChunkBytes) return std::nullopt;
  // TMA cannot step through experts that are broadcast.
  if (routing.experts > 1 &&
      (problem.gate.values.batch_strides.inner == 0 || problem.down.values.batch_strides.inner == 0))
    return std::nullopt;
  const auto slots = static_cast<int>(routing.slots());
  const auto tokens = static_cast<int>(routing.tokens);
  const auto first =
      plan_strips({slots * problem.hidden / kRowsInStrip, gated ? 2 : 1, width, tokens, 1}, gpu, options);
  const auto second =
      plan_strips({tokens * width / kRowsInStrip, slots / tokens, problem.hidden, slots, 1}, gpu, options);
  if (!first || !second || second->block_units * kRowsInStrip > kStripWarps * kWarpSize) return std::nullopt;
  return GpuFewSlotsPlan{.workspace_bytes = static_cast<size_t>(2 * problem.hidden * slots),
                         .layers = {*first, *second}};
}

}  // namespace

bool gpu_fuses(const FewSlotsProblem& problem, const Gpu& gpu, const Options& options) {
  if (!problem.quantizes) return plan_as_strips(problem, gpu, options).has_value();
  constexpr int64_t kLongestAxis = 1 << 24;
  const int64_t width = problem.combine.columns;
  const auto suits = [](const Operand& weight, int64_t rows, int64_t k) {
    return weight.values.dtype == Dtype::kFloat8E4m3 && weight.scales.dtype == Dtype::kFloat32 &&
           !weight.global_scale.present() &&
           (weight.block_columns == kFp8StageK || weight.block_columns >= k) && k % kFp8StageK == 0 &&
           k <= kLongestAxis && tma_addressable(weight.values, rows, k);
  };
  // It adds in another order than the grouped GEMMs, and its grids cover the whole chip.
  return gpu.hopper && problem.route.tokens == 0 && options.kernel.empty() && !options.batch_invariant &&
         usable_sms(gpu, options.num_sms) == gpu.sm_count &&
         problem.combine.routing.top_k <= kMostFewSlotsChoices && problem.epilogue.activation.gated() &&
         suits(problem.gate, problem.hidden, width) && suits(problem.up, problem.hidden, width) &&
         suits(problem.down, width, problem.hidden);
}

GpuFewSlotsPlan plan_gpu_few_slots(const FewSlotsProblem& problem, const Gpu& gpu, const Options& options) {
  if (!problem.quantizes) return plan_as_strips(problem, gpu, options).value_or(GpuFewSlotsPlan{});
  const int64_t values = problem.combine.routing.slots() * problem.hidden;
  return {.workspace_bytes = static_cast<size_t>(values) * sizeof(float),
          .prefetches = 3 * values * problem.combine.columns <= gpu.l2_bytes};
}

}  // namespace ridgeline
