#include "backend/cuda/sm90/gemm/scale_load_params.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "backend/cuda/plan/gemm/tiles.h"
#include "backend/cuda/plan/gemm/weight_form.h"

namespace ridgeline::gpu {
namespace {

FastDivisor divisor(int64_t size) {
  return FastDivisor(static_cast<int>(std::min<int64_t>(size, std::numeric_limits<int>::max())));
}

ScaleSource scale_source(const Operand& operand, int k, int block_k) {
  const Matrix& scales = operand.scales;
  const int size = size_of(scales.dtype);
  return {.data = scales.data,
          .batch_steps = {scales.batch_strides.outer * size, scales.batch_strides.inner * size},
          .block_row_step = static_cast<int>(scales.row_stride * size),
          .word_step = static_cast<int>(size == 4 ? scales.column_stride * size : 4),
          .block_rows = divisor(operand.block_rows),
          .blocks_per_scale = divisor(ceil_div(operand.block_columns, block_k)),
          .scale_bytes = scale_bytes(scales.dtype),
          .row_bytes = static_cast<int>((k - 1) / operand.block_columns + 1) * scale_bytes(scales.dtype)};
}

// Returns whether the scales can be copied. The tile has `tile_rows` of this operand's rows, from a multiple
// of that number on if it is `aligned`.
bool describe(ScaleLoadParams& load_params, const GemmShape& shape, int tile_rows, bool aligned) {
  Operand& operand = load_params.operand;
  if (!operand.quantized()) {
    // A global scale is then the only one, for each of the rows that the kernel counts.
    operand = {.scales = operand.global_scale, .block_columns = kWholeAxis};
    load_params.first_up_row = 0;
  }
  load_params.source = scale_source(operand, shape.k, kStageKBytes / size_of(shape.dtype));
  load_params.first_row = static_cast<int>(operand.first_row);
  load_params.row_step = static_cast<int>(operand.row_step);
  const int64_t copy_stride = kScalesAtOnce * operand.row_step * operand.scales.row_stride;
  load_params.copy_step = operand.block_rows == 1 ? static_cast<int>(copy_stride * sizeof(float)) : 0;
  const bool steps_fit = std::max(std::abs(copy_stride), std::abs(operand.scales.column_stride)) <=
                         std::numeric_limits<int>::max() / int64_t{sizeof(float)};

  const bool one_for_each_lane = load_params.entry_rows > 1;
  const bool one_for_the_tile =
      operand.scales.row_stride == 0 || (aligned && operand.block_rows % tile_rows == 0 && !shape.gated);
  return operand.scales.dtype == Dtype::kFloat32 && !operand.global_scale.present() && steps_fit &&
         (operand.block_rows == 1 || one_for_each_lane || one_for_the_tile);
}

// Whether each operand has a scale for every stage, A's in whole aligned chunks, and B's for groups of
// columns.
bool lie_in_units(const ScaleLoadParams& a, const ScaleLoadParams& b, const GpuGemmPlan& plan) {
  constexpr int kUnitBytes = kChunkStages * sizeof(float);
  const auto for_each_stage = [](const ScaleLoadParams& load_params) {
    return load_params.source.data != nullptr && load_params.source.blocks_per_scale.divisor() == 1;
  };
  const ScaleSource& rows = a.source;
  const int64_t offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(rows.data)) | rows.block_row_step |
                          rows.batch_steps.inner | rows.batch_steps.outer;
  return for_each_stage(a) && for_each_stage(b) && b.entry_rows > 1 && a.operand.block_rows == 1 &&
         a.first_row == 0 && a.row_step == 1 && rows.word_step == sizeof(float) &&
         offsets % kUnitBytes == 0 && plan.shape.rows == RowSource::kInOrder &&
         plan.shape.k_stages() % (kChunkStages * plan.config.cluster.splits) == 0;
}

}  // namespace

void describe_scales(ScaledGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan) {
  const Tile& tile = kTiles[plan.config.tile];
  params.scale_layout = scale_layout(plan.shape, plan.config);
  params.scale_chunks = FastDivisor(params.scale_layout.chunks);
  auto& [a, b] = params.scale_loads;
  a = {.entry_rows = 1, .operand = problem.a};
  b = {.first_up_row = static_cast<int>(problem.b_up.first_row),
       .entry_rows = tile.columns / params.scale_layout.b_entries,
       .operand = problem.b};
  const bool copies_a = describe(a, plan.shape, tile.rows, !tile.grouped());
  params.copies_scales = describe(b, plan.shape, tile.columns, true) && copies_a;
  params.copies_scale_units = params.copies_scales && lie_in_units(a, b, plan);
}

void describe_scales(SwappedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan) {
  params.scales[0] = scale_source(problem.a, plan.shape.k, kFp8StageK);
  params.scales[1] = scale_source(problem.b, plan.shape.k, scale_block_k(plan.shape.weight_form));
  params.b_global_scale = problem.b.global_scale;
  params.words = word_layout(plan.shape, kTiles[plan.config.tile]);
  params.first_row = static_cast<int>(problem.b.first_row);
  params.first_up_row = static_cast<int>(problem.b_up.first_row);
  params.row_step = static_cast<int>(problem.b.row_step);
}

}  // namespace ridgeline::gpu
