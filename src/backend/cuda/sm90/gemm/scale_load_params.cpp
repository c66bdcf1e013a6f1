#include "backend/cuda/sm90/gemm/scale_load_params.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/plan/gemm/tiles.h"
#include "backend/cuda/plan/gemm/weight_form.h"
#include "backend/cuda/sm90/gemm/load_params.h"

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
    // A global scale is then the only one.
    operand = {.scales = operand.global_scale,
               .block_columns = kWholeAxis,
               .first_row = operand.first_row,
               .row_step = operand.row_step};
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

EndScales end_scales_of(const GemmProblem& problem, const GpuGemmPlan& plan) {
  const Operand& a = problem.a;
  const Operand& b = problem.b;
  return {.present = {plan.shape.row_scales_at_end, plan.shape.column_scales_at_end},
          .copied = b.scales.dtype == Dtype::kFloat32 &&
                    (!plan.shape.row_scales_at_end || a.scales.dtype == Dtype::kFloat32),
          .dtypes = {a.scales.dtype, b.scales.dtype},
          .sources = {scale_source(a, plan.shape.k, kFp8StageK), scale_source(b, plan.shape.k, kFp8StageK)},
          .first_row = static_cast<int>(b.first_row),
          .first_up_row = static_cast<int>(problem.b_up.first_row),
          .row_step = static_cast<int>(b.row_step)};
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
  params.end_scales = end_scales_of(problem, plan);
  if (plan.shape.row_scales_at_end) a.operand.scales = {};
  if (plan.shape.column_scales_at_end) b.operand.scales = {};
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
  params.a_scales_at_end = plan.shape.mixed() && !plan.shape.a_scales_by_block;
}

void describe_scales(MixedGemmParams& params, const GemmProblem& problem, const GpuGemmPlan& plan) {
  describe_scales(static_cast<SwappedGemmParams&>(params), problem, plan);
  const GemmShape& shape = plan.shape;
  const Tile& tile = kTiles[plan.config.tile];
  const Operand& b = problem.b;
  params.weight_scales = weight_scale_layout(shape, tile);
  params.scale_batch_axes = batch_axes(b.scales);
  params.zero_batch_axes = batch_axes(b.zeros);
  params.scale_dtype = b.scales.dtype;
  params.group_shift = shape.b_group_shift;
  params.splits_halves = shape.gated && b.row_step == 1;
  const int box_columns = tile.columns / (params.splits_halves ? 2 : 1);
  const bool by_k = shape.weight_form == WeightForm::kFp4;
  for (int block = 0; block < kMostMixedBlocks; ++block) {
    for (int h = 0; h < 2; ++h) {
      const auto offset = [&](int bytes, int half_bytes) {
        const int pitch = by_k ? kFp4ScaleRun : bytes;
        const int next_row = params.splits_halves ? half_bytes : (shape.gated ? 1 : 8) * pitch;
        return (block >> shape.b_group_shift) * (by_k ? 1 : box_columns * bytes) + h * next_row;
      };
      params.scale_offsets[block][h] = offset(shape.b_scale_bytes, params.weight_scales.scale_half);
      params.zero_offsets[block][h] =
          params.weight_scales.zeros() + offset(1, params.weight_scales.zero_half);
    }
  }
  params.scale_stage_bytes =
      params.weight_scales.groups * tile.columns * (shape.b_scale_bytes + (shape.b_has_zeros ? 1 : 0));
  params.scales_pdl_safe = b.pdl_safe && !plan.stages_scales;

  const Extent size{ceil_div(problem.k, b.block_columns),
                    std::max(b.first_row, problem.b_up.first_row) + (problem.n - 1) * b.row_step + 1};
  const Extent box{params.weight_scales.groups, box_columns};
  if (by_k) {
    return encode_dense_map(params.scale_map, b.scales, {size.columns, size.rows}, problem.batch_sizes,
                            {box.columns, box.rows});
  }
  encode_dense_map(params.scale_map, b.scales.transposed(), size, problem.batch_sizes, box);
  if (shape.b_has_zeros)
    encode_dense_map(params.zero_map, b.zeros.transposed(), size, problem.batch_sizes, box);
}

}  // namespace ridgeline::gpu
