#include "backend/cuda/sm90/gemm/launch.h"

#include <algorithm>
#include <type_traits>

#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/plan/gemm/tiles.h"
#include "backend/cuda/sm90/gemm/load_params.h"
#include "backend/cuda/sm90/gemm/scale_load_params.h"
#include "hopper_gemm_kernels.h"

namespace ridgeline::gpu {
namespace {

static_assert(kGemmKernels.size() == kTiles.size());

// Where the last wave would not be full, fewer clusters take as many steps each, and share the memory
// bandwidth and the power among fewer. That gains up to 2% for FP8 and FP4, and nothing for dense GEMMs.
int launched_clusters(const GemmShape& shape, const HopperConfig& config, int steps) {
  if (shape.family == Family::kDense || shape.grouped() || config.resident_b) return config.clusters;
  return ceil_div(steps, ceil_div(steps, config.clusters));
}

// `params` is the whole of the kernel's argument, or its base. Its load parameters for A must already be set.
void launch_with(GemmParams& params, const Queue& queue, const GemmProblem& problem,
                 const GpuGemmPlan& plan) {
  const GemmShape& shape = plan.shape;
  const HopperConfig& config = plan.config;
  const Tile& tile = kTiles[config.tile];
  const ClusterShape cluster = config.cluster;

  params.scheduler = DenseScheduler(tile_grid(shape, tile), cluster, config.band_height);
  params.layout = shared_layout(shape, config);
  params.stages = FastDivisor(config.stages);
  params.loads[1] = b_load_params(params.operand_maps[1], problem, plan, queue.gpu);
  params.has_sources = shape.rows != RowSource::kInOrder;
  params.gathers = shape.rows == RowSource::kGathered;
  params.tma_store = plan.tma_store;
  params.plain_store =
      plan.tma_store && problem.epilogue.activation.kind == ActivationKind::kNone && !shape.residual;
  params.only_rounds = params.plain_store && !problem.epilogue.bias.present() &&
                       !problem.epilogue.scale.present() && problem.epilogue.alpha == 1 &&
                       cluster.splits == 1;
  // The boxes of a wide store lie kWarpRows rows apart in shared memory, so they must be that tall.
  params.wide_stores = params.plain_store && tile.wide_store_columns() > 0 && problem.m >= kWarpRows &&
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
  if (params.wide_stores) {
    encode_run_map(params.out_map, problem.out, size, problem.batch_sizes, {kWarpRows, columns},
                   tile.wide_store_columns() / columns);
  } else if (plan.tma_store) {
    encode_tensor_map(params.out_map, problem.out, size, problem.batch_sizes,
                      {std::min<int64_t>(problem.m, kWarpRows), columns});
    if (shape.residual) {
      encode_tensor_map(params.residual_map, problem.epilogue.residual, size, problem.batch_sizes,
                        {kWarpRows, columns});
    }
  }
  launch(queue, kGemmKernels[config.tile](shape),
         {dim3(cluster.size(), launched_clusters(shape, config, params.scheduler.step_count())),
          tile.threads(), params.layout.total, cluster.size()},
         &params);
}

// Tensor maps that are not encoded are never read, so the parameters are not cleared. A kernel without groups
// takes only the base of WithGroups.
template <class Params>
void launch_family(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan) {
  WithGroups<Params> params;
  if constexpr (std::is_same_v<Params, MixedGemmParams>) {
    const auto has_vectors = [&](const Matrix& matrix) {
      return !matrix.present() ||
             (matrix.dtype == problem.out.dtype && tma_addressable(matrix, problem.m, problem.n));
    };
    params.stores_vectors = size_of(problem.out.dtype) == 2 && problem.n % 8 == 0 &&
                            has_vectors(problem.out) && has_vectors(problem.epilogue.residual) &&
                            problem.epilogue.bias.row_stride == 0;
  }
  if constexpr (std::is_same_v<Params, SwappedGemmParams>) {
    const int k_in_stage = stage_k(plan.shape.dtype, plan.shape.weight_form);
    params.short_stage_k = plan.shape.k % k_in_stage;
    params.short_stage = 2 * params.short_stage_k <= k_in_stage ? plan.shape.k / k_in_stage : -1;
    params.stores_pairs = size_of(problem.out.dtype) == 2 && problem.n % 2 == 0 &&
                          tma_addressable(problem.out, problem.m, problem.n);
  }
  if constexpr (std::is_same_v<Params, ScaledGemmParams>) params.out_scales = problem.out_scales;
  if constexpr (!std::is_same_v<Params, DenseGemmParams>) {
    if (!plan.shape.fitted()) describe_scales(params, problem, plan);
  }
  params.loads[0] = plan.shape.grouped() ? grouped_a_load_params(params.grouped, problem, plan)
                                         : dense_a_load_params(params.operand_maps[0], problem, plan);
  launch_with(params, queue, problem, plan);
}

}  // namespace

void launch_hopper_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan) {
  if (plan.shape.mixed()) return launch_family<MixedGemmParams>(queue, problem, plan);
  if (plan.shape.swapped()) return launch_family<SwappedGemmParams>(queue, problem, plan);
  if (plan.shape.scaled()) return launch_family<ScaledGemmParams>(queue, problem, plan);
  launch_family<DenseGemmParams>(queue, problem, plan);
}

void launch_hopper_implicit_gemm(const Queue& queue, const GemmProblem& problem, const Windows& windows,
                                 const GpuGemmPlan& plan) {
  DenseGemmParams params;
  params.loads[0] = im2col_a_load_params(params, windows, plan);
  launch_with(params, queue, problem, plan);
}

}  // namespace ridgeline::gpu
