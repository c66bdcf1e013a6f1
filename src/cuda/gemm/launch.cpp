#include "cuda/gemm/launch.h"

#include <array>
#include <atomic>
#include <utility>

#include "cuda/gemm/fallback.h"
#include "cuda/gemm/params.h"
#include "cuda/gemm/repack.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/tensor_map.h"

namespace ridgeline::gpu {
namespace {

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&hopper_gemm_kernel<kIndices>...};
}

const void* ready_kernel(int device, int tile, Dtype dtype) {
  static constexpr auto kKernels = kernel_table(std::make_integer_sequence<int, kTileCount>());
  static_assert(kMaxDevices <= 64);
  static std::array<std::array<std::atomic<uint64_t>, kDtypeNames.size()>, kTileCount> opted_in_devices;

  const void* kernel = kKernels[tile](dtype);
  std::atomic<uint64_t>& opted_in = opted_in_devices[tile][static_cast<size_t>(dtype)];
  if (const uint64_t bit = uint64_t{1} << device; (opted_in.load(std::memory_order_acquire) & bit) == 0) {
    reserve_shared_memory(kernel, device, kHopperSharedBytes);
    opted_in.fetch_or(bit, std::memory_order_release);
  }
  return kernel;
}

BatchAxes batch_axes(const Matrix& matrix) {
  return {matrix.batch_strides.outer != 0, matrix.batch_strides.inner != 0};
}

// Cuts `rows` into enough boxes for every block that shares them, and for both halves of a gate.
OperandFeed make_feed(const Matrix& operand, Major major, int rows, int sharers, bool gated) {
  const int box_rows = major == Major::kMn ? kMmaRows : rows / std::max(sharers, gated ? 2 : 1);
  const int boxes = rows / box_rows;
  return {.box_rows = box_rows,
          .boxes = boxes,
          .first_up_box = gated ? boxes / 2 : boxes,
          .major = major,
          .batch_axes = batch_axes(operand),
          .resident = false};
}

void encode_operand(CUtensorMap& map, const GemmProblem& problem, const Matrix& operand, int64_t rows,
                    const OperandFeed& feed) {
  const int depth = kStageDepthBytes / size_of(operand.dtype);
  if (feed.major == Major::kK) {
    encode_tensor_map(map, operand, {rows, problem.k}, problem.batch_sizes, {feed.box_rows, depth});
  } else {
    encode_tensor_map(map, operand.transposed(), {problem.k, rows}, problem.batch_sizes,
                      {depth, feed.box_rows});
  }
}

void launch_hopper(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan) {
  const HopperShape& shape = plan.shape;
  const HopperConfig& config = plan.config;
  const Tile& tile = kTiles[config.tile];
  const ClusterShape cluster = config.cluster;

  GemmParams params{};
  params.scheduler = DenseScheduler(tile_grid(shape, tile), cluster, config.band_height);
  params.layout = shared_layout(shape, config);
  params.stages = FastDivisor(config.stages);
  params.a_feed =
      make_feed(problem.a.values, shape.a_major, loaded_a_rows(shape, tile, cluster), cluster.columns, false);
  params.b_feed = make_feed(problem.b.values, shape.b_major, tile.columns, cluster.rows, shape.gated);
  params.b_feed.resident = config.resident_b;
  params.tma_store = plan.tma_store;
  params.residual_batch_axes = batch_axes(problem.epilogue.residual);
  params.epilogue = problem.epilogue;
  params.out = problem.out;

  encode_operand(params.a_map, problem, problem.a.values, problem.m, params.a_feed);
  encode_operand(params.b_map, problem, problem.b.values, problem.n, params.b_feed);
  if (shape.gated) encode_operand(params.b_up_map, problem, problem.b_up.values, problem.n, params.b_feed);
  if (plan.tma_store) {
    const Extent size{problem.m, problem.n};
    const Extent box{kWarpRows, tile.store_box_columns()};
    encode_tensor_map(params.out_map, problem.out, size, problem.batch_sizes, box);
    if (shape.residual)
      encode_tensor_map(params.residual_map, problem.epilogue.residual, size, problem.batch_sizes, box);
  }
  launch(queue, ready_kernel(queue.device, config.tile, shape.dtype),
         {dim3(cluster.size(), config.clusters), tile.threads(), params.layout.total, cluster.size()},
         &params);
}

}  // namespace

void launch_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan,
                 std::byte* workspace) {
  if (!plan.tensor_cores) return launch_fallback(queue, problem, plan.shape.sm_limit);

  GemmProblem aligned = problem;
  const auto repack = [&](Matrix& operand, int64_t rows) {
    Repacked copy = repacked_layout(operand, rows, problem.k, problem.batch_sizes);
    copy.matrix.data = std::exchange(workspace, workspace + copy.bytes);
    launch_repack(queue, operand, copy, rows, problem.k, plan.shape.sm_limit);
    operand = copy.matrix;
  };
  if (plan.repack_a) repack(aligned.a.values, problem.m);
  if (plan.repack_b) repack(aligned.b.values, problem.n);
  if (plan.repack_b && problem.gated()) repack(aligned.b_up.values, problem.n);
  launch_hopper(queue, aligned, plan);
}

}  // namespace ridgeline::gpu
