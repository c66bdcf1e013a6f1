#include "cuda/attention/launch.h"

#include <algorithm>
#include <utility>

#include "cuda/attention/fallback.h"
#include "cuda/attention/merge.h"
#include "cuda/gemm/repack.h"
#include "cuda/runtime/tensor_map.h"

namespace ridgeline::gpu {
namespace {

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&attention_kernel<kIndices>...};
}

const void* ready_kernel(int device, int tile, Dtype dtype) {
  static constexpr auto kKernels = kernel_table(std::make_integer_sequence<int, kAttentionTileCount>());
  static SharedMemoryGrant grants[kAttentionTileCount][2];
  const void* kernel = kKernels[tile](dtype);
  grants[tile][dtype == Dtype::kFloat16 ? 0 : 1].ensure(kernel, device);
  return kernel;
}

// Returns what is left of the workspace.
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

void describe_operands(AttentionParams& params, const AttentionTiling& tiling) {
  const AttentionProblem& problem = params.problem;
  const auto [q, k, v] = operands_of(problem);
  const int box_queries = std::min(tiling.queries(), problem.queries);
  params.query_box_bytes = box_queries * tiling.packed_heads * kStageDepthBytes;
  params.consumers = ceil_div(box_queries * tiling.packed_heads, kMmaRows);
  encode_interleaved_map(params.query_map, problem.q, {q.rows, q.columns}, q.batch_sizes,
                         {box_queries, kSlabColumns}, tiling.packed_heads);
  if (problem.paging.present()) return;
  encode_tensor_map(params.key_maps[0], problem.k, {k.rows, k.columns}, k.batch_sizes,
                    {tiling.keys, kSlabColumns});
  encode_tensor_map(params.key_maps[1], problem.v, {v.rows, v.columns}, v.batch_sizes,
                    {tiling.keys, kSlabColumns});
}

bool has_aligned_pairs(const Matrix& mask) {
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(mask.data) / size_of(mask.dtype));
  return mask.column_stride == 1 &&
         (first | mask.row_stride | mask.batch_strides.inner | mask.batch_strides.outer) % 2 == 0;
}

}  // namespace

void launch_attention(const Queue& queue, const AttentionProblem& problem, const GpuAttentionPlan& plan,
                      std::byte* workspace) {
  if (plan.tile == GpuAttentionPlan::kFallback)
    return launch_attention_fallback(queue, problem, plan.sm_limit);
  const AttentionTile& tile = kAttentionTiles[plan.tile];
  AttentionParams params;
  params.problem = problem;
  workspace = repack_operands(queue, params.problem, plan, workspace);
  describe_operands(params, plan.tiling);
  params.scheduler = AttentionScheduler(problem, plan.tiling);
  // The largest product has the largest score only under a positive scale.
  params.adjusts_scores = problem.mask.present() || problem.softcap > 0 || problem.scale <= 0;
  params.mask_has_pairs = has_aligned_pairs(problem.mask);
  params.score_unit = params.adjusts_scores ? 1 : problem.scale;
  params.exponent_unit = params.score_unit * kLog2E;
  if (plan.merges) {
    auto* sums = reinterpret_cast<float*>(workspace);
    params.partial = {
        sums,
        reinterpret_cast<SoftmaxTotal*>(sums + partial_rows(problem, plan.tiling.splits) * tile.value_depth),
        plan.tiling.splits, tile.value_depth};
  }

  launch(queue, ready_kernel(queue.device, plan.tile, problem.q.dtype),
         {static_cast<unsigned>(std::min(params.scheduler.steps(), plan.sm_limit)), kAttentionThreads,
          tile.layout().total},
         &params);
  if (plan.merges) launch_merge(queue, problem, params.partial, plan.sm_limit);
  if (problem.mask.present()) launch_attention_repair(queue, problem, plan.sm_limit);
}

}  // namespace ridgeline::gpu
