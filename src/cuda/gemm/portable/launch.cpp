#include "cuda/gemm/portable/launch.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "cuda/gemm/portable/params.h"
#include "plan/gemm/portable_tiles.h"

namespace ridgeline::gpu::portable {
namespace {

constexpr int kBandRows = 2048;

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&gemm_kernel<kIndices>...};
}

const void* ready_kernel(int device, int tile, Dtype dtype, Feed feed) {
  static constexpr auto kKernels = kernel_table(std::make_integer_sequence<int, kPortableTileCount>());
  constexpr size_t kTypes = static_cast<size_t>(Dtype::kFloat32) + 1;
  static SharedMemoryGrant grants[kPortableTileCount][kTypes][static_cast<size_t>(Feed::kCount)];
  const void* kernel = kKernels[tile](dtype, feed);
  grants[tile][static_cast<size_t>(dtype)][static_cast<size_t>(feed)].ensure(kernel, device,
                                                                             kPortableSharedBytes);
  return kernel;
}

Feed feed_of(const GemmShape& shape) {
  if (shape.swapped()) return is_fp4(shape.weight_form) ? Feed::kFp4B : Feed::kFp8B;
  return shape.b_major == Major::kMn ? Feed::kTransposedB : Feed::kRows;
}

FastDivisor divisor_of(int64_t count) {
  return FastDivisor(static_cast<int>(std::min<int64_t>(count, std::numeric_limits<int>::max())));
}

ScaleBlocks scale_blocks_of(const Operand& operand, int run) {
  return {divisor_of(operand.block_rows), divisor_of(ceil_div(operand.block_columns, run))};
}

}  // namespace

void launch_product(const Queue& queue, const GemmProblem& problem, const Windows* windows,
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
    params.windows = {*windows, divisor_of(windows->down.output), divisor_of(windows->across.output),
                      divisor_of(windows->across.taps),
                      divisor_of(problem.k / windows->taps() * size_of(shape.dtype))};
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
                      windows != nullptr ? Feed::kWindows : feed_of(shape)),
         {looping_grid(blocks, queue.gpu, shape.sm_limit), tile.threads(), tile.shared_bytes(b_depth_bytes)},
         &params);
  if (config.splits > 1)
    launch_add_splits(queue, problem, params.partial_sums, config.splits, shape.sm_limit);
}

}  // namespace ridgeline::gpu::portable
