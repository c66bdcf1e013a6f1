#include "backend/cuda/sm80/gemm/launch.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/sm80/gemm/params.h"
#include "portable_gemm_kernels.h"

namespace ridgeline::gpu::portable {
namespace {

constexpr int kBandRows = 2048;

static_assert(kGemmKernels.size() == kPortableTiles.size());

LoadKind load_kind_of(const GemmShape& shape) {
  if (shape.weight_form == WeightForm::kInt4) return LoadKind::kInt4B;
  if (shape.weight_form == WeightForm::kInt8) return LoadKind::kInt8B;
  if (shape.swapped()) return is_fp4(shape.weight_form) ? LoadKind::kFp4B : LoadKind::kFp8B;
  return shape.b_major == Major::kMn ? LoadKind::kTransposedB : LoadKind::kRows;
}

FastDivisor divisor_of(int64_t count) {
  return FastDivisor(static_cast<int>(std::min<int64_t>(count, std::numeric_limits<int>::max())));
}

ScaleBlocks scale_blocks_of(const Operand& operand, int block_k) {
  return {divisor_of(operand.block_rows), divisor_of(ceil_div(operand.block_columns, block_k))};
}

}  // namespace

void launch_gemm(const Queue& queue, const GemmProblem& problem, const Windows* windows,
                 const GpuGemmPlan& plan, std::byte* workspace) {
  const GemmShape& shape = plan.shape;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only a portable plan comes here.
  const PortableConfig& config = *plan.portable;
  const PortableTile& tile = kPortableTiles[config.tile];
  GemmParams params{.problem = problem};
  TileGrid grid = tile_grid(shape, config);
  const int band_height = kBandRows / tile.rows;
  int64_t blocks = int64_t{tile.blocks_per_sm} * queue.gpu.sm_count;
  if (shape.grouped()) {
    grid.m = static_cast<int>(problem.m);
    params.grouped = GroupedScheduler(problem.groups, grid, {}, band_height, GroupedScheduler::kMostSteps);
  } else {
    params.dense =
        DenseScheduler(grid, {.splits = config.splits}, std::min(band_height, ceil_div(grid.m, tile.rows)));
    blocks = int64_t{params.dense.step_count()} * config.splits;
  }
  if (windows != nullptr) {
    params.windows = {*windows,
                      divisor_of(windows->along_h.output),
                      divisor_of(windows->along_w.output),
                      divisor_of(windows->along_w.filter_size),
                      divisor_of(windows->along_h.filter_size),
                      divisor_of(problem.k / windows->filter_area() * size_of(shape.dtype))};
  }
  if (tile.scaled()) {
    const int block_k = common_scale_block_k(problem);
    params.block_shift = std::countr_zero(static_cast<unsigned>(block_k));
    params.scale_blocks[0] = scale_blocks_of(problem.a, block_k);
    params.scale_blocks[1] = scale_blocks_of(problem.b, block_k);
  }
  if (config.splits > 1) {
    params.partial_sums = partial_sums_layout(shape);
    params.partial_sums.data = workspace;
  }
  const int b_stage_k_bytes = tile.stage_k_bytes * bits_of(problem.b.values.dtype) / bits_of(shape.dtype);
  const LoadKind load_kind = windows != nullptr ? LoadKind::kWindows : load_kind_of(shape);
  launch(queue, kGemmKernels[config.tile](shape.dtype, load_kind),
         {looping_grid(blocks, queue.gpu, shape.sm_limit), tile.threads(),
          tile.shared_bytes(b_stage_k_bytes, load_kind >= LoadKind::kInt8B)},
         &params);
  if (config.splits > 1)
    launch_add_splits(queue, problem, params.partial_sums, config.splits, shape.sm_limit);
}

}  // namespace ridgeline::gpu::portable
