// Describes Q, K and V to TMA, and launches the planned Hopper attention tile.
#include "backend/cuda/sm90/attention/launch.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "backend/cuda/common/runtime/tensor_map.h"

namespace ridgeline::gpu {
namespace {

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&attention_kernel<kIndices>...};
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

// The loaders move 16-bit columns, so they take Q and K in FP8 as half as many of those.
void pair_fp8_columns(AttentionProblem& problem) {
  for (Matrix* matrix : {&problem.q, &problem.k}) {
    *matrix = {matrix->data,
               problem.v.dtype,
               matrix->row_stride / 2,
               1,
               {matrix->batch_strides.outer / 2, matrix->batch_strides.inner / 2}};
  }
  problem.head_dim /= 2;
}

// A plan may not depend on addresses, so this is decided at each launch.
bool values_are_in_keys(const AttentionProblem& problem) {
  const auto layout = [](const Matrix& matrix) {
    return std::tuple(matrix.data, matrix.row_stride, matrix.batch_strides.outer, matrix.batch_strides.inner);
  };
  return layout(problem.k) == layout(problem.v) && problem.head_dim_v <= problem.head_dim;
}

AttentionVariant variant_for(const AttentionParams& params, const AttentionTile& tile) {
  if (tile.wide() && values_are_in_keys(params.problem)) return AttentionVariant::kValuesInKeys;
  return params.problem.mask.present() || params.adjusts_scores ? AttentionVariant::kGeneral
                                                                : AttentionVariant::kPlain;
}

}  // namespace

void launch_hopper_attention(const Queue& queue, AttentionParams& params, const GpuAttentionPlan& plan) {
  static constexpr auto kKernels = kernel_table(std::make_integer_sequence<int, kAttentionTileCount>());
  const AttentionTile& tile = plan.compiled();
  if (tile.kind == AttentionKind::kFp8Scores) pair_fp8_columns(params.problem);
  describe_operands(params, plan.tiling);
  launch(queue, kKernels[plan.tile](params.problem.v.dtype, variant_for(params, tile)),
         {static_cast<unsigned>(std::min(params.scheduler.steps(), plan.blocks)), tile.threads(),
          tile.layout().total, params.merges_in_cluster ? plan.tiling.splits : 1},
         &params);
}

}  // namespace ridgeline::gpu
