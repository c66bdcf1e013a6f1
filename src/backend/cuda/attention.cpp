// Launches planned attention: repacks operands, runs the main kernel, and then merges its KV splits.
#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/cuda/common/attention/fallback.h"
#include "backend/cuda/common/attention/merge.h"
#include "backend/cuda/common/gemm/repack.h"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/plan/attention/gpu_plan.h"
#include "backend/cuda/plan/gemm/portable_tiles.h"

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

template <int... kIndices>
constexpr auto portable_kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&portable_attention_kernel<kIndices>...};
}

void launch_portable(const Queue& queue, const AttentionParams& params, const GpuAttentionPlan& plan) {
  static constexpr auto kKernels =
      portable_kernel_table(std::make_integer_sequence<int, kPortableAttentionTileCount>());
  static SharedMemoryGrant grants[kPortableAttentionTileCount][2];
  const Dtype dtype = params.problem.q.dtype;
  const void* kernel = kKernels[plan.tile](dtype);
  grants[plan.tile][dtype == Dtype::kFloat16 ? 0 : 1].ensure(kernel, queue.device, kPortableSharedBytes);
  launch(queue, kernel,
         {looping_grid(params.scheduler.steps(), queue.gpu, plan.sm_limit), kPortableAttentionThreads,
          portable_shared_bytes(plan.compiled())},
         &params);
}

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

// Encodes one input's tensor maps. `encode(map, columns)` must describe a TMA box of that width.
template <class Encode>
void describe_atoms(AttentionParams& params, AttentionInput input, int columns, Encode&& encode) {
  const int copied = round_up(columns, kUnitColumns);
  params.copied_columns[input] = copied;
  if (copied >= kAtomColumns) encode(params.maps[input].whole, kAtomColumns);
  if (copied % kAtomColumns != 0) encode(params.maps[input].rest, copied % kAtomColumns);
}

void describe_operands(AttentionParams& params, const AttentionTiling& tiling) {
  const AttentionProblem& problem = params.problem;
  const std::array operands = operands_of(problem);
  const AttentionOperand& q = operands[kQueryInput];
  const int box_queries = std::min(tiling.queries(), problem.queries);
  params.query_box_rows = most_rows(problem, tiling);
  params.consumers = ceil_div(params.query_box_rows, kMmaRows);
  describe_atoms(params, kQueryInput, q.columns, [&](CUtensorMap& map, int width) {
    encode_interleaved_atom_map(map, problem.q, {q.rows, q.columns}, q.batch_sizes, {box_queries, width},
                                tiling.packed_heads);
  });
  const int box_keys =
      problem.paging.present() ? std::gcd(tiling.keys, operands[kKeyInput].rows) : tiling.keys;
  params.key_box_rows = box_keys < kFewestKeysInBox ? 0 : box_keys;
  if (params.key_box_rows == 0) return;
  for (const AttentionInput input : {kKeyInput, kValueInput}) {
    const AttentionOperand& operand = operands[input];
    describe_atoms(params, input, operand.columns, [&](CUtensorMap& map, int width) {
      encode_atom_map(map, problem.*operand.matrix, {operand.rows, operand.columns}, operand.batch_sizes,
                      {box_keys, width});
    });
  }
}

void launch_hopper(const Queue& queue, AttentionParams& params, const GpuAttentionPlan& plan) {
  const AttentionTile& tile = plan.compiled();
  describe_operands(params, plan.tiling);
  launch(queue, ready_kernel(queue.device, plan.tile, params.problem.q.dtype),
         {static_cast<unsigned>(std::min(params.scheduler.steps(), plan.blocks)), tile.threads(),
          tile.layout().total, params.merges_in_cluster ? plan.tiling.splits : 1},
         &params);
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
  const AttentionTile& tile = plan.compiled();
  AttentionParams params{};
  params.problem = problem;
  workspace = repack_operands(queue, params.problem, plan, workspace);
  params.scheduler = AttentionScheduler(problem, plan.tiling);
  // The scale can be folded into the exponent only if it is positive, since only then does the largest raw QK
  // value give the row max.
  params.adjusts_scores = problem.mask.present() || problem.softcap > 0 || problem.scale <= 0;
  params.mask_has_pairs = has_aligned_pairs(problem.mask);
  params.score_unit = params.adjusts_scores ? 1 : problem.scale;
  params.exponent_unit = params.score_unit * kLog2E;
  params.streams_keys =
      2.0 * problem.sequences * problem.kv_heads * problem.keys * (problem.head_dim + problem.head_dim_v) >
          static_cast<double>(queue.gpu.l2_bytes) &&
      problem.paging.present() && problem.queries <= plan.tiling.queries();
  params.merges_in_cluster = plan.merge == Merge::kInCluster;
  if (plan.merge == Merge::kByKernel)
    params.partial = {reinterpret_cast<float4*>(workspace), plan.tiling.splits, tile.part_quads()};

  plan.portable ? launch_portable(queue, params, plan) : launch_hopper(queue, params, plan);
  if (plan.merge == Merge::kByKernel) launch_merge(queue, problem, params.partial, plan.sm_limit);
  if (problem.mask.present()) launch_attention_repair(queue, problem, plan.sm_limit);
}

const Registration kAttentionKernel(planned_kernel<AttentionProblem, GpuAttentionPlan, plan_gpu_attention,
                                                   launch_attention>({}, gpu_attention_kernels));

}  // namespace ridgeline::gpu
