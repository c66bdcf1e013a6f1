// Launches planned attention: repacks operands, runs the main kernel, and then merges its KV splits.
#include <utility>

#include "backend/cuda/common/attention/fallback.h"
#include "backend/cuda/common/attention/fp8_cache.h"
#include "backend/cuda/common/attention/merge.h"
#include "backend/cuda/common/attention/summarise_mask.h"
#include "backend/cuda/common/gemm/repack.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/plan/attention/gpu_plan.h"
#include "backend/cuda/sm80/attention/launch.h"
#include "backend/cuda/sm90/attention/launch.h"

namespace ridgeline::gpu {
namespace {

// Copies the operands that TMA cannot address into the workspace, and returns the rest of the workspace.
std::byte* repack_operands(const Queue& queue, AttentionProblem& problem, const GpuAttentionPlan& plan,
                           std::byte* workspace) {
  for (int i = 0; const AttentionOperand& operand : operands_of(problem)) {
    if (!plan.repacks[i++]) continue;
    Repacked copy = operand.copy_in(problem);
    copy.matrix.data = std::exchange(workspace, workspace + copy.bytes);
    launch_repack(queue, problem.*operand.matrix, copy, operand.rows, operand.columns, plan.sm_limit);
    problem.*operand.matrix = copy.matrix;
  }
  return workspace;
}

bool has_aligned_pairs(const Matrix& mask) {
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(mask.data) / size_of(mask.dtype));
  return mask.column_stride == 1 &&
         (first | mask.row_stride | mask.batch_strides.inner | mask.batch_strides.outer) % 2 == 0;
}

void launch_attention(const Queue& queue, const AttentionProblem& problem, const GpuAttentionPlan& plan,
                      std::byte* workspace) {
  if (plan.tile == GpuAttentionPlan::kFallback)
    return launch_attention_fallback(queue, problem, plan.sm_limit);
  const AttentionTile& tile = plan.compiled();
  AttentionParams params{};
  params.problem = problem;
  workspace = repack_operands(queue, params.problem, plan, workspace);
  params.scheduler = AttentionScheduler(problem, plan.tiling);
  params.adjusts_scores = problem.softcap > 0 || problem.scale < kLeastFoldedScale;
  const float folded = params.adjusts_scores ? 1 : problem.scale;
  params.folded_scale = ScoreScale::of(folded, folded);
  params.mask_has_pairs = has_aligned_pairs(problem.mask);
  if (problem.mask.present())
    launch_summarise_mask(queue, params, plan,
                          std::exchange(workspace, workspace + mask_workspace_bytes(plan.mask_rows)));
  params.streams_keys =
      2.0 * problem.sequences * problem.kv_heads * problem.keys * (problem.head_dim + problem.head_dim_v) >
          static_cast<double>(queue.gpu.l2_bytes) &&
      problem.paging.present() && problem.queries * (problem.heads / problem.kv_heads) <= plan.tiling.rows;
  params.merges_in_cluster = plan.merge == Merge::kInCluster;
  if (plan.merge == Merge::kByKernel)
    params.partial = {reinterpret_cast<float4*>(workspace), plan.tiling.splits, tile.part_quads()};

  if (plan.path == AttentionPath::kFp8Cache) {
    launch_fp8_cache_attention(queue, params, plan);
  } else if (plan.path == AttentionPath::kPortable) {
    launch_portable_attention(queue, params, plan);
  } else {
    launch_hopper_attention(queue, params, plan);
  }
  if (plan.merge == Merge::kByKernel)
    launch_merge(queue, problem, plan.tiling, params.partial, plan.sm_limit);
  if (problem.mask.present()) launch_attention_repair(queue, problem, params.needs_repair, plan.sm_limit);
}

const Registration kAttentionKernel(planned_kernel<AttentionProblem, GpuAttentionPlan, plan_gpu_attention,
                                                   launch_attention>({}, gpu_attention_kernels));

}  // namespace
}  // namespace ridgeline::gpu
