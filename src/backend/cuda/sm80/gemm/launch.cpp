#include "backend/cuda/sm80/gemm/launch.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/sm80/gemm/params.h"

namespace ridgeline::gpu::portable {
namespace {

constexpr int kBandRows = 2048;

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&gemm_kernel<kIndices>...};
}

const void* ready_kernel(int device, int tile, Dtype dtype, LoadKind load_kind) {
  static constexpr auto kKernels = kernel_table(std::make_integer_sequence<int, kPortableTileCount>());
  constexpr size_t kTypes = static_cast<size_t>(Dtype::kFloat32) + 1;
  static SharedMemoryGrant grants[kPortableTileCount][kTypes][static_cast<size_t>(LoadKind::kCount)];
  const void* kernel = kKernels[tile](dtype, load_kind);
  grants[tile][static_cast<size_t>(dtype)][static_cast<size_t>(load_kind)].ensure(kernel, device,
                                                                                  kPortableSharedBytes);
  return kernel;
}

LoadKind load_kind_of(const GemmShape& shape) {
  if (shape.swapped()) return is_fp4(shape.weight_form) ? LoadKind::kFp4B : LoadKind::kFp8B;
  return shape.b_major == Major::kMn ? LoadKind::kTransposedB : LoadKind::kRows;
}

FastDivisor divisor_of(int64_t count) {
  return FastDivisor(static_cast<int>(std::min<int64_t>(count, std::numeric_limits<int>::max())));
}

ScaleBlocks scale_blocks_of(const Operand& operand, int run) {
  return {divisor_of(operand.block_rows), divisor_of(ceil_div(operand.block_columns, run))};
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
    params.windows = {*windows, divisor_of(windows->along_h.output), divisor_of(windows->along_w.output),
                      divisor_of(windows->along_w.filter_size),
                      divisor_of(problem.k / windows->filter_area() * size_of(shape.dtype))};
  }
  if (tile.scaled()) {
    const int run = scaled_run(problem);
    params.run_shift = std::countr_zero(static_cast<unsigned>(run));
    params.scale_blocks[0] = scale_blocks_of(problem.a, run);
    params.scale_blocks[1] = scale_blocks_of(problem.b, run);
  }
  if (config.splits > 1) {
    params.partial_sums = partial_sums_layout(shape);
    params.partial_sums.data = workspace;
  }
  const int b_depth_bytes = tile.depth_bytes * bits_of(problem.b.values.dtype) / bits_of(shape.dtype);
  launch(queue,
         ready_kernel(queue.device, config.tile, shape.dtype,
                      windows != nullptr ? LoadKind::kWindows : load_kind_of(shape)),
         {looping_grid(blocks, queue.gpu, shape.sm_limit), tile.threads(), tile.shared_bytes(b_depth_bytes)},
         &params);
  if (config.splits > 1)
    launch_add_splits(queue, problem, params.partial_sums, config.splits, shape.sm_limit);
}

}  // namespace ridgeline::gpu::portable
