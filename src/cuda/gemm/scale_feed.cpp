#include "cuda/gemm/scale_feed.h"

#include <algorithm>
#include <limits>

#include "plan/gemm/weight_form.h"

namespace ridgeline::gpu {
namespace {

FastDivisor divisor(int64_t size) {
  return FastDivisor(static_cast<int>(std::min<int64_t>(size, std::numeric_limits<int>::max())));
}

// Returns whether the scales can be copied. The tile has `tile_rows` of this operand's rows, from a multiple
// of that number on if it is `aligned`.
bool describe(ScaleFeed& feed, const HopperShape& shape, int tile_rows, bool aligned) {
  Operand& operand = feed.operand;
  if (!operand.quantized()) {
    // A global scale is then the only one, for each of the rows that the kernel counts.
    operand = {.scales = operand.global_scale, .block_columns = kWholeAxis};
    feed.first_up_row = 0;
  }
  feed.block_rows = divisor(operand.block_rows);
  feed.block_stages = divisor(ceil_div(operand.block_columns, kStageDepthBytes / size_of(shape.dtype)));
  feed.copy_stride =
      operand.block_rows == 1 ? kScalesAtOnce * operand.row_step * operand.scales.row_stride : 0;

  const bool one_for_each_lane = feed.entry_rows > 1;
  const bool one_for_the_tile =
      operand.scales.row_stride == 0 || (aligned && operand.block_rows % tile_rows == 0 && !shape.gated);
  return operand.scales.dtype == Dtype::kFloat32 && !operand.global_scale.present() &&
         (operand.block_rows == 1 || one_for_each_lane || one_for_the_tile);
}

ScaleSource scale_source(const Operand& operand, int k, int run_depth) {
  const Matrix& scales = operand.scales;
  const int size = size_of(scales.dtype);
  return {.data = scales.data,
          .batch_steps = {scales.batch_strides.outer * size, scales.batch_strides.inner * size},
          .block_row_step = static_cast<int>(scales.row_stride * size),
          .word_step = static_cast<int>(size == 4 ? scales.column_stride * size : 4),
          .block_rows = divisor(operand.block_rows),
          .block_runs = divisor(ceil_div(operand.block_columns, run_depth)),
          .scale_bytes = scale_bytes(scales.dtype),
          .row_bytes = static_cast<int>((k - 1) / operand.block_columns + 1) * scale_bytes(scales.dtype)};
}

}  // namespace

void describe_scales(ScaledGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan) {
  const Tile& tile = kTiles[plan.config.tile];
  params.scale_layout = scale_layout(plan.shape, plan.config);
  params.scale_chunks = FastDivisor(params.scale_layout.chunks);
  auto& [a, b] = params.scale_feeds;
  a = {.operand = problem.a, .entry_rows = 1};
  b = {.operand = problem.b,
       .first_up_row = static_cast<int>(problem.b_up.first_row),
       .entry_rows = tile.columns / params.scale_layout.b_entries};
  const bool copies_a = describe(a, plan.shape, tile.rows, !tile.grouped());
  params.copies_scales = describe(b, plan.shape, tile.columns, true) && copies_a;
}

void describe_scales(SwappedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan) {
  params.scales[0] = scale_source(problem.a, plan.shape.k, kFp8StageDepth);
  params.scales[1] = scale_source(problem.b, plan.shape.k, scale_depth(plan.shape.weight_form));
  params.b_global_scale = problem.b.global_scale;
  params.words = word_layout(plan.shape, kTiles[plan.config.tile]);
  params.first_row = static_cast<int>(problem.b.first_row);
  params.first_up_row = static_cast<int>(problem.b_up.first_row);
  params.row_step = static_cast<int>(problem.b.row_step);
}

}  // namespace ridgeline::gpu
