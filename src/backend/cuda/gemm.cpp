#include "backend/cuda/gemm.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "backend/cuda/common/gemm/fallback.h"
#include "backend/cuda/common/gemm/gather_rows.h"
#include "backend/cuda/common/gemm/repack.h"
#include "backend/cuda/common/quantize/dequantize.h"
#include "backend/cuda/common/runtime/device.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/plan/gemm/grouped_route.h"
#include "backend/cuda/sm80/gemm/launch.h"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/scale_load_params.h"

namespace ridgeline::gpu {
namespace {

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&hopper_gemm_kernel<kIndices>...};
}

const void* ready_kernel(int device, int tile, const GemmShape& shape) {
  static constexpr auto kKernels = kernel_table(std::make_integer_sequence<int, kTileCount>());
  static_assert(kMaxDevices <= 64);
  // Two things choose among a tile's kernels: the operands' type, and the result's or the weights' form.
  constexpr size_t kTypes = static_cast<size_t>(Dtype::kFloat8E4m3) + 1;
  static_assert(static_cast<size_t>(WeightForm::kFp8Transposed) < kTypes);
  static SharedMemoryGrant grants[kTileCount][kTypes][kTypes];

  const void* kernel = kKernels[tile](shape);
  const auto variant =
      shape.swapped() ? static_cast<size_t>(shape.weight_form) : static_cast<size_t>(shape.store_type);
  grants[tile][static_cast<size_t>(shape.dtype)][variant].ensure(kernel, device);
  return kernel;
}

BatchAxes batch_axes(const Matrix& matrix) {
  return {matrix.batch_strides.outer != 0, matrix.batch_strides.inner != 0};
}

struct StageShare {
  Major major;
  int rows;     // Of the operand, in a stage.
  int sharers;  // Blocks that multicast to one another.
};

// Cuts the stage into enough boxes for every block that shares it, and for both halves of a gate.
TmaLoadParams make_load_params(OperandMaps& maps, const GemmProblem& problem, Matrix operand,
                               const Matrix& up, int64_t rows, StageShare share) {
  const bool k_major = share.major == Major::kK;
  const int depth = kStageKBytes / size_of(operand.dtype);
  const int64_t k = operand.dtype == Dtype::kFloat4Pair ? problem.k / 2 : problem.k;
  TmaLoadParams load_params{
      .box_rows = k_major ? share.rows / std::max(share.sharers, up.present() ? 2 : 1) : depth,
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
                      {depth, load_params.box_rows});
  } else if (load_params.has_whole_boxes) {
    encode_tensor_map(maps.whole, operand, {rows, k}, batch_sizes, {load_params.box_rows, depth});
  }
  if (load_params.has_edge_box) {
    encode_tensor_map(maps.edge, operand, {rows, k}, batch_sizes, {rows % load_params.box_rows, depth});
  }
  return load_params;
}

// A's feed in a grouped tile, which has tensor maps of its own or none.
TmaLoadParams prepare_groups(GroupLoadParams& load_params, const GemmProblem& problem,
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
  load_params.out_scales = problem.out_scales;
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

// A's feed in a convolution, whose maps are of the images.
TmaLoadParams prepare_windows(DenseGemmParams& params, const Windows& windows, const GpuGemmPlan& plan) {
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

// Where the last wave would not be full, fewer clusters take as many steps each, and share the memory and the
// power among fewer. It gains FP8 and FP4 up to 2%, and dense products nothing.
int launched_clusters(const GemmShape& shape, const HopperConfig& config, int steps) {
  if (shape.family == Family::kDense || shape.grouped() || config.resident_b) return config.clusters;
  return ceil_div(steps, ceil_div(steps, config.clusters));
}

// `params` is the whole of the kernel's argument, or its first part. Its feed of A is ready.
void launch_with(GemmParams& params, const Queue& queue, const GemmProblem& problem,
                 const GpuGemmPlan& plan) {
  const GemmShape& shape = plan.shape;
  const HopperConfig& config = plan.config;
  const Tile& tile = kTiles[config.tile];
  const ClusterShape cluster = config.cluster;

  params.scheduler = DenseScheduler(tile_grid(shape, tile), cluster, config.band_height);
  params.layout = shared_layout(shape, config);
  params.stages = FastDivisor(config.stages);
  params.loads[1] = make_load_params(params.operand_maps[1], problem, problem.b.values, problem.b_up.values,
                                     problem.n, {shape.b_major, tile.columns, cluster.rows});
  params.loads[1].pdl_safe = problem.b.pdl_safe;
  params.loads[1].resident = config.resident_b;
  params.loads[1].streamed = streams_b(shape, config, queue.gpu);
  params.has_sources = shape.rows != RowSource::kInOrder;
  params.gathers = shape.rows == RowSource::kGathered;
  params.tma_store = plan.tma_store;
  params.plain_store =
      plan.tma_store && problem.epilogue.activation.kind == ActivationKind::kNone && !shape.residual;
  params.only_rounds = params.plain_store && !problem.epilogue.bias.present() &&
                       problem.epilogue.alpha == 1 && cluster.splits == 1;
  // A run's boxes lie a whole warp's rows apart.
  params.stores_runs = params.plain_store && tile.store_run_columns() > 0 && problem.m >= kWarpRows &&
                       shape.n % tile.store_box_columns() == 0;
  params.streams_out =
      int64_t{shape.m} * shape.n * shape.batch_outer * shape.batch_inner * size_of(problem.out.dtype) >
      queue.gpu.l2_bytes;
  params.stores_float_pairs = problem.out.dtype == Dtype::kFloat32 && !shape.residual && shape.n % 8 == 0 &&
                              tma_addressable(problem.out, problem.m, problem.n);
  params.residual_batch_axes = batch_axes(problem.epilogue.residual);
  params.epilogue = problem.epilogue;
  params.out = problem.out;

  const Extent size{problem.m, problem.n};
  const int columns = tile.store_box_columns();
  if (params.stores_runs) {
    encode_run_map(params.out_map, problem.out, size, problem.batch_sizes, {kWarpRows, columns},
                   tile.store_run_columns() / columns);
  } else if (plan.tma_store) {
    encode_tensor_map(params.out_map, problem.out, size, problem.batch_sizes,
                      {std::min<int64_t>(problem.m, kWarpRows), columns});
    if (shape.residual) {
      encode_tensor_map(params.residual_map, problem.epilogue.residual, size, problem.batch_sizes,
                        {kWarpRows, columns});
    }
  }
  launch(queue, ready_kernel(queue.device, config.tile, shape),
         {dim3(cluster.size(), launched_clusters(shape, config, params.scheduler.step_count())),
          tile.threads(), params.layout.total, cluster.size()},
         &params);
}

// Maps that are not encoded are never read, so the parameters are not cleared. A kernel without groups takes
// only the part before them.
template <class Params>
void launch_family(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan) {
  WithGroups<Params> params;
  if constexpr (std::is_same_v<Params, SwappedGemmParams>) {
    const int depth = stage_k(plan.shape.dtype, plan.shape.weight_form);
    params.short_depth = plan.shape.k % depth;
    params.short_stage = 2 * params.short_depth <= depth ? plan.shape.k / depth : -1;
    params.stores_pairs = size_of(problem.out.dtype) == 2 && problem.n % 2 == 0 &&
                          tma_addressable(problem.out, problem.m, problem.n);
  }
  if constexpr (!std::is_same_v<Params, DenseGemmParams>) describe_scales(params, problem, plan);
  const GemmShape& shape = plan.shape;
  const ClusterShape cluster = plan.config.cluster;
  params.loads[0] =
      shape.grouped()
          ? prepare_groups(params.grouped, problem, plan)
          : make_load_params(
                params.operand_maps[0], problem, problem.a.values, {}, problem.m,
                {shape.a_major, loaded_a_rows(shape, kTiles[plan.config.tile], cluster), cluster.columns});
  launch_with(params, queue, problem, plan);
}

void launch_hopper(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan) {
  if (plan.shape.swapped()) return launch_family<SwappedGemmParams>(queue, problem, plan);
  if (plan.shape.scaled()) return launch_family<ScaledGemmParams>(queue, problem, plan);
  launch_family<DenseGemmParams>(queue, problem, plan);
}

}  // namespace

void launch_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan,
                 std::byte* workspace) {
  if (!plan.tensor_cores) return launch_fallback(queue, problem, plan.shape.sm_limit);
  if (plan.workspace_bytes == 0 && !plan.portable) return launch_hopper(queue, problem, plan);

  GemmProblem staged = problem;
  const auto stage = [&](Operand& operand, const StagedShape& shape, Staging staging) {
    if (staging == Staging::kInPlace) return;
    const int64_t rows = shape.rows;
    Repacked copy = staged_layout(operand, staging, shape);
    copy.matrix.data = std::exchange(workspace, workspace + copy.bytes);
    if (staging == Staging::kRepack) {
      launch_repack(queue, operand.values, copy, rows, problem.k, plan.shape.sm_limit);
    } else {
      launch_dequantize(
          queue, {{rows, problem.k, copy.batch_sizes, copy.matrix, applied_in_staging(operand, staging)}},
          plan.shape.sm_limit);
    }
    operand = left_to_the_kernel(operand, staging);
    operand.values = copy.matrix;
  };
  stage(staged.a, staged_a_shape(problem, plan), plan.a_staging);
  stage(staged.b, staged_b_shape(problem, plan.shape), plan.b_staging);
  if (problem.gated()) stage(staged.b_up, staged_b_shape(problem, plan.shape), plan.b_staging);
  if (plan.portable) return portable::launch_gemm(queue, staged, nullptr, plan, workspace);
  if (plan.shape.rows == RowSource::kCopied) {
    Matrix copy = ordered_rows_layout(problem, plan.shape).matrix;
    copy.data = workspace;
    launch_gather_rows(queue, staged, copy, plan.shape.sm_limit);
    staged.a.values = copy;
  }
  staged.groups.pdl_safe = true;
  staged.b.pdl_safe = plan.b_staging == Staging::kInPlace;
  launch_hopper(queue, staged, plan);
}

void launch_implicit_gemm(const Queue& queue, const GemmProblem& problem, const Windows& windows,
                          const GpuGemmPlan& plan, std::byte* workspace) {
  if (plan.portable) return portable::launch_gemm(queue, problem, &windows, plan, workspace);
  DenseGemmParams params;
  params.loads[0] = prepare_windows(params, windows, plan);
  launch_with(params, queue, problem, plan);
}

const Registration kGemmKernel(
    planned_kernel<GemmProblem, GpuGemmPlan, plan_gpu_gemm, launch_gemm>({}, gpu_gemm_kernels));

}  // namespace ridgeline::gpu
