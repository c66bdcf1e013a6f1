#include "backend/cuda/sm90/gemm/load_params.h"

#include <algorithm>
#include <cstdlib>

#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/plan/gemm/grouped_route.h"
#include "backend/cuda/plan/gemm/tiles.h"

namespace ridgeline::gpu {
namespace {

struct StageShare {
  Major major;
  int rows;     // The operand's rows in a stage.
  int sharers;  // Blocks that multicast to one another.
  int row_bytes = kStageKBytes;
};

// Cuts the stage into enough boxes for every block that shares it, and for both halves of a gate.
TmaLoadParams make_load_params(OperandMaps& maps, const GemmProblem& problem, Matrix operand,
                               const Matrix& up, int64_t rows, StageShare share) {
  const bool k_major = share.major == Major::kK;
  const int box_k = share.row_bytes / size_of(operand.dtype);
  const int64_t k = is_pair(operand.dtype) ? problem.k / 2 : problem.k;
  TmaLoadParams load_params{
      .box_rows = k_major ? share.rows / std::max(share.sharers, up.present() ? 2 : 1) : box_k,
      .major = share.major};
  load_params.boxes = share.rows / load_params.box_rows;
  load_params.first_up_box = up.present() ? load_params.boxes / 2 : load_params.boxes;
  BatchIndex batch_sizes = problem.batch_sizes;
  if (up.present()) {
    load_params.up_comes_first = up.data < operand.data;
    operand.batch_strides.outer = std::abs(up.data - operand.data) / size_of(operand.dtype);
    operand.data = std::min(operand.data, up.data);
    batch_sizes.outer = 2;
  }
  load_params.batch_axes = batch_axes(operand);
  load_params.has_whole_boxes = !k_major || rows >= load_params.box_rows;
  load_params.has_edge_box = k_major && rows % load_params.box_rows != 0;

  if (!k_major) {
    encode_tensor_map(maps.whole, operand.transposed(), {k, rows}, batch_sizes,
                      {box_k, load_params.box_rows});
  } else if (load_params.has_whole_boxes) {
    encode_tensor_map(maps.whole, operand, {rows, k}, batch_sizes, {load_params.box_rows, box_k});
  }
  if (load_params.has_edge_box) {
    encode_tensor_map(maps.edge, operand, {rows, k}, batch_sizes, {rows % load_params.box_rows, box_k});
  }
  return load_params;
}

}  // namespace

TmaLoadParams dense_a_load_params(OperandMaps& maps, const GemmProblem& problem, const GpuGemmPlan& plan) {
  const ClusterShape cluster = plan.config.cluster;
  const int rows = loaded_a_rows(plan.shape, kTiles[plan.config.tile], cluster);
  return make_load_params(maps, problem, problem.a.values, {}, problem.m,
                          {plan.shape.a_major, rows, cluster.columns});
}

TmaLoadParams grouped_a_load_params(GroupLoadParams& load_params, const GemmProblem& problem,
                                    const GpuGemmPlan& plan) {
  const Tile& tile = kTiles[plan.config.tile];
  const ClusterShape cluster = plan.config.cluster;
  const Matrix& a = problem.a.values;
  const int box_rows = tile.rows / cluster.columns;
  TileGrid grid = tile_grid(plan.shape, tile);
  grid.m = static_cast<int>(problem.m);
  load_params.scheduler =
      GroupedScheduler(problem.groups, grid, cluster, plan.config.band_height, large_group_rows(plan.shape));
  load_params.boxes = {std::min(box_rows, grid.m)};
  load_params.source_repeats = FastDivisor(std::max(1, static_cast<int>(problem.groups.source_repeats)));
  load_params.entry_bytes = work_entry_bytes(plan.shape, tile);
  load_params.first_row = a.data;
  load_params.pitch = static_cast<uint32_t>(a.row_stride * size_of(a.dtype));
  load_params.row_bytes = plan.shape.k * size_of(a.dtype);
  for (int level = 0; level < load_params.boxes.levels() && plan.shape.rows != RowSource::kGathered;
       ++level) {
    encode_tensor_map(load_params.row_maps[level], a, {problem.m, problem.k}, problem.batch_sizes,
                      {load_params.boxes.height(level), kStageKBytes / size_of(a.dtype)});
  }
  return {.box_rows = box_rows,
          .boxes = cluster.columns,
          .first_up_box = cluster.columns,
          .major = Major::kK,
          .batch_axes = batch_axes(a)};
}

TmaLoadParams im2col_a_load_params(DenseGemmParams& params, const Windows& windows, const GpuGemmPlan& plan) {
  const ClusterShape cluster = plan.config.cluster;
  const int rows = plan.shape.m;
  const int box_rows = loaded_a_rows(plan.shape, kTiles[plan.config.tile], cluster) / cluster.columns;
  const auto axis_of = [](const WindowAxis& axis) {
    return Im2colParams::Axis{FastDivisor(static_cast<int>(axis.output)), static_cast<int>(axis.stride),
                              static_cast<int>(axis.padding), static_cast<int>(axis.dilation)};
  };
  params.windows = {axis_of(windows.along_h),
                    axis_of(windows.along_w),
                    FastDivisor(plan.shape.k_stages() / static_cast<int>(windows.filter_area())),
                    FastDivisor(static_cast<int>(windows.along_w.filter_size)),
                    FastDivisor(plan.shape.k_stages() / static_cast<int>(windows.along_t.filter_size)),
                    static_cast<int>(windows.along_t.stride),
                    static_cast<int>(windows.along_t.dilation),
                    rows,
                    static_cast<int>(windows.channels)};
  const TmaLoadParams load_params{.box_rows = box_rows,
                                  .boxes = cluster.columns,
                                  .first_up_box = cluster.columns,
                                  .major = Major::kK,
                                  .has_whole_boxes = rows >= box_rows,
                                  .has_edge_box = rows % box_rows != 0,
                                  .has_windows = true};
  if (load_params.has_whole_boxes) encode_window_map(params.operand_maps[0].whole, windows, box_rows);
  if (load_params.has_edge_box) encode_window_map(params.operand_maps[0].edge, windows, rows % box_rows);
  return load_params;
}

TmaLoadParams b_load_params(OperandMaps& maps, const GemmProblem& problem, const GpuGemmPlan& plan,
                            const Gpu& gpu) {
  const HopperConfig& config = plan.config;
  const Tile& tile = kTiles[config.tile];
  TmaLoadParams load_params =
      make_load_params(maps, problem, problem.b.values, problem.b_up.values, problem.n,
                       {plan.shape.b_major, tile.columns, config.cluster.rows,
                        b_row_bytes(tile, plan.shape.dtype, plan.shape.weight_form)});
  load_params.pdl_safe = problem.b.pdl_safe;
  load_params.resident = config.resident_b;
  load_params.streamed = streams_b(plan.shape, config, gpu);
  return load_params;
}

}  // namespace ridgeline::gpu
