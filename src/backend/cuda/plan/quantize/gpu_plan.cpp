// Chooses among the quantisation kernels.
#include "backend/cuda/plan/quantize/gpu_plan.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/plan/norm/gpu_plan.h"
#include "backend/plan.h"
#include "core/matrix.h"

namespace ridgeline {
namespace {

// The lanes that hold one scale block, or 0 if a warp cannot. A block that is a whole row may leave some
// idle.
int lanes_of_block(const QuantizeProblem& problem) {
  const Operand& target = problem.quantized;
  const int64_t columns = std::min(target.block_columns, problem.columns);
  const auto lanes =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(columns, kQuantizeVectorLength))));
  const bool fits = !problem.given_scale.present() && target.block_rows == 1 && columns > 0 && lanes <= 32 &&
                    (columns == problem.columns || columns == lanes * kQuantizeVectorLength) &&
                    problem.block_count() * lanes < (1 << 30);
  return fits ? static_cast<int>(lanes) : 0;
}

// The threads that hold a whole row of 16-bit values for E4M3, or 0 if the problem is another.
int team_of_row(const QuantizeProblem& problem) {
  const Operand& target = problem.quantized;
  const int64_t threads = ceil_div(problem.columns, kHeldVectors * kVectorValues);
  const bool fits = !problem.given_scale.present() && target.block_rows == 1 &&
                    target.block_columns >= problem.columns && problem.columns > 0 &&
                    problem.columns % kVectorValues == 0 && threads <= kLargestRowTeam &&
                    problem.block_count() < (1 << 30) && size_of(problem.plain.dtype) == 2 &&
                    has_whole_vectors(problem.plain, problem.plain.dtype) && target.values.present() &&
                    has_whole_vectors(target.values, Dtype::kFloat8E4m3);
  return fits ? static_cast<int>(std::bit_ceil(static_cast<uint64_t>(threads))) : 0;
}

}  // namespace

GpuQuantizePlan plan_gpu_quantize(const QuantizeProblem& problem, const Gpu& gpu, const Options& options) {
  const Operand& target = problem.quantized;
  const int sm_limit = usable_sms(gpu, options.num_sms);
  GpuQuantizePlan plan{.sm_limit = sm_limit};
  plan.lanes_per_block = lanes_of_block(problem);
  if (plan.lanes_per_block != 0) return plan;
  plan.row_team = team_of_row(problem);
  if (plan.row_team != 0) return plan;
  constexpr int kLeastSliceValues = 4 * kQuantizeThreads * kQuantizeVectorLength;
  constexpr int kSlicesPerSm = 8;
  const int64_t block_values =
      std::min(problem.rows, target.block_rows) * std::min(problem.columns, target.block_columns);
  const int64_t wanted = ceil_div(int64_t{kSlicesPerSm} * sm_limit, problem.block_count());
  plan.slices = static_cast<int>(std::clamp<int64_t>(block_values / kLeastSliceValues, 1, wanted));
  if (plan.slices > 1 && !problem.given_scale.present())
    plan.workspace_bytes =
        round_up(problem.block_count() * plan.slices * sizeof(uint32_t), kWorkspaceAlignment);
  return plan;
}

}  // namespace ridgeline
