// The GEMM's plans, with no GPU: what the kernel relies on must hold for every legal configuration.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "backend/cuda/plan/gemm/cost_model.h"
#include "backend/cuda/plan/gemm/fitted_route.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/plan/gemm/tiles.h"
#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline {
namespace {

constexpr Gpu kAmpere{.sm_count = 82, .l2_bytes = 6 << 20, .bytes_per_second = 0.9e12};

// Log-uniform, from 1 to `most`.
int64_t sample_size(std::mt19937& random, double most) {
  return static_cast<int64_t>(std::pow(most, std::uniform_real_distribution<>()(random)));
}

GemmShape sample_shape(std::mt19937& random, double largest) {
  const auto size = [&](double most) { return static_cast<int>(sample_size(random, most)); };
  const auto chance = [&](unsigned one_in) { return random() % one_in == 0; };
  GemmShape shape{.m = size(largest), .n = size(largest), .k = size(largest)};
  if (chance(3)) shape.batch_inner = size(5);
  if (chance(3)) shape.batch_outer = size(4);
  shape.sm_limit = chance(2) ? kH100.sm_count : size(kH100.sm_count);
  shape.family = static_cast<Family>(random() % 4);
  shape.dtype = !chance(4)                       ? Dtype::kBfloat16
                : shape.family == Family::kDense ? Dtype::kFloat32
                                                 : Dtype::kFloat16;
  shape.gated = chance(3);
  shape.batch_invariant = chance(4);
  if (shape.scaled()) {
    if (shape.dtype == Dtype::kBfloat16) shape.dtype = Dtype::kFloat8E4m3;
    shape.b_rows_per_scale = 1 << random() % 7;
  } else if (shape.mixed()) {
    constexpr WeightForm kForms[] = {WeightForm::kInt4, WeightForm::kInt8, WeightForm::kFp4,
                                     WeightForm::kPlain};
    shape.weight_form = kForms[random() % (shape.gated || shape.batch_invariant ? 3 : 4)];
    if (is_fp4(shape.weight_form)) shape.dtype = Dtype::kBfloat16;
    if (weight_bits(shape.weight_form) == 4 && chance(3)) shape.dtype = Dtype::kFloat8E4m3;
    shape.b_group_shift = random() % 8;
    shape.b_scale_bytes = is_fp4(shape.weight_form) ? 1 : 2;
    shape.b_has_zeros = !is_fp4(shape.weight_form) && chance(2);
    if (shape.fitted()) shape.fitted_rows = fitted_rows(shape);
  } else if (shape.swapped()) {
    shape.b_scale_words = 1 + random() % 8;
    shape.weight_form = static_cast<WeightForm>(1 + random() % 4);
    if (is_fp4(shape.weight_form) ? chance(2) : shape.weight_form == WeightForm::kFp8Transposed)
      shape.dtype = Dtype::kFloat8E4m3;
  } else if (shape.dtype != Dtype::kFloat32) {
    if (chance(2)) shape.a_major = Major::kMn;
    if (chance(2)) shape.b_major = Major::kMn;
  }
  return shape;
}

// Runs the scheduler as the grid would.
void expect_every_stage_of_every_tile_once(const GemmShape& shape, const HopperConfig& config) {
  const TileGrid grid = tile_grid(shape, kTiles[config.tile]);
  const DenseScheduler scheduler(grid, config.cluster, config.band_height);
  std::map<std::array<int, 4>, int> stages_done;
  int64_t elements = 0;
  for (int step = 0; step < scheduler.step_count(); ++step) {
    for (int rank = 0; rank < config.cluster.size(); ++rank) {
      const ClusterPosition position = scheduler.position_of(rank);
      const WorkItem work = scheduler.work_at(step, position);
      ASSERT_LT(work.k_begin, work.k_end);
      if (config.resident_b) {
        ASSERT_EQ(work.column, scheduler.work_at(step % config.clusters, position).column);
      }
      if (work.valid_rows <= 0 || work.valid_columns <= 0) continue;
      ASSERT_TRUE(work.row % grid.tile_rows == 0 && work.row + work.valid_rows <= shape.m);
      ASSERT_TRUE(work.column % grid.tile_columns == 0 && work.column + work.valid_columns <= shape.n);
      ASSERT_TRUE(work.batch_outer < shape.batch_outer && work.batch_inner < shape.batch_inner);
      int& done = stages_done[{work.batch_outer, work.batch_inner, work.row, work.column}];
      ASSERT_EQ(work.k_begin, std::exchange(done, work.k_end));
      if (work.k_end == grid.k_stages) elements += int64_t{work.valid_rows} * work.valid_columns;
    }
  }
  ASSERT_EQ(elements, int64_t{shape.m} * shape.n * shape.batch_outer * shape.batch_inner);
}

TEST(Scheduler, CoversEveryTileOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const GemmShape shape = sample_shape(random, 3000);
    for (const HopperConfig& config : legal_configs(shape, kH100)) {
      ASSERT_NO_FATAL_FAILURE(expect_every_stage_of_every_tile_once(shape, config))
          << trial << ": " << name_of(config);
    }
  }
}

void expect_legal(const GemmShape& shape, const HopperConfig& config) {
  const SharedLayout layout = shared_layout(shape, config);
  ASSERT_LE(layout.total, kHopperSharedBytes);
  ASSERT_TRUE(layout.a_bytes % 1024 == 0 && layout.stage_bytes % 1024 == 0)
      << "the swizzle repeats every 1024 bytes";
  ASSERT_TRUE(layout.partial_sums % 16 == 0 && layout.bias % 8 == 0 && layout.pipeline_barriers % 8 == 0);
  ASSERT_LE((config.stages - 1) * layout.stage_bytes + kTiles[config.tile].rows * kStageKBytes, layout.total);
  ASSERT_EQ(config.stages % kTiles[config.tile].ways(), 0) << "each consumer keeps to its own stages";
  if (shape.scaled()) {
    const ScaleLayout scales = scale_layout(shape, config);
    ASSERT_GE(scales.b_pitch, scales.b_entries);
    ASSERT_GT(scales.chunks * kChunkStages, config.stages);
    ASSERT_TRUE(layout.scales % 16 == 0 && scales.chunk_bytes % 16 == 0 && scales.b_pitch % 2 == 0);
  }
  ASSERT_GE(config.stages, 2) << "a stage is released only after the next has been issued";
  ASSERT_TRUE(config.clusters >= 1 && config.clusters * config.cluster.size() <= shape.sm_limit);
  ASSERT_TRUE(!config.resident_b || config.stages % shape.k_stages() == 0);
  if (config.cluster.splits > 1) {
    ASSERT_FALSE(shape.batch_invariant);
    ASSERT_LE(count_clusters(tile_grid(shape, kTiles[config.tile]), config.cluster).steps, config.clusters);
  }
  const double estimate = estimate_microseconds(shape, config, kH100);
  ASSERT_TRUE(std::isfinite(estimate) && estimate > 0) << estimate;
}

// Gives the shape groups, where grouped_route.h allows them.
void give_groups(GemmShape& shape, std::mt19937& random) {
  if (shape.dtype == Dtype::kFloat32 || shape.weight_form == WeightForm::kFp8Transposed || shape.fitted())
    return;
  const bool can_quantize = shape.scaled() && shape.gated && shape.dtype == Dtype::kFloat8E4m3;
  shape.role = Role::kGrouped;
  shape.quantizes = can_quantize && random() % 2 == 0;
  shape.a_major = Major::kK;
  shape.rows = static_cast<RowSource>(random() % 3);
}

TEST(Configs, EveryShapeHasSomeAndAllAreLegal) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 10000; ++trial) {
    GemmShape shape = sample_shape(random, 200000);
    if (trial % 2 == 1) give_groups(shape, random);
    std::set<std::string> names;
    for (const HopperConfig& config : legal_configs(shape, kH100)) {
      ASSERT_NO_FATAL_FAILURE(expect_legal(shape, config)) << trial << ": " << name_of(config);
      ASSERT_TRUE(names.insert(name_of(config)).second) << name_of(config);
    }
    ASSERT_FALSE(names.empty()) << trial;
  }
}

alignas(256) std::array<std::byte, 16> memory;

GemmProblem dense_problem(int64_t m, int64_t n, int64_t k, Dtype dtype = Dtype::kBfloat16) {
  return {.m = m,
          .n = n,
          .k = k,
          .a = {{memory.data(), dtype, k, 1}},
          .b = {{memory.data(), dtype, k, 1}},
          .out = {memory.data(), dtype, n, 1}};
}

TEST(Plan, UsesTheFallbackOnlyWhereItMust) {
  EXPECT_TRUE(plan_gpu_gemm(dense_problem(64, 64, 64), kH100, {}).tensor_cores);
  EXPECT_TRUE(
      plan_gpu_gemm(dense_problem(64, 64, 64, Dtype::kFloat32), kH100, {.allow_tf32 = true}).tensor_cores);
  EXPECT_FALSE(plan_gpu_gemm(dense_problem(64, 64, 64, Dtype::kFloat32), kH100, {}).tensor_cores);
  EXPECT_FALSE(plan_gpu_gemm(dense_problem(64, 64, 0), kH100, {}).tensor_cores);
  EXPECT_FALSE(plan_gpu_gemm(dense_problem(int64_t{1} << 31, 8, 8), kH100, {}).tensor_cores);
}

TEST(Plan, EveryPortableConfigurationFitsAConsumerCardAndItsWorkspace) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 300; ++trial) {
    const GemmShape sampled = sample_shape(random, 20000);
    const auto plans = gpu_gemm_plans(dense_problem(sampled.m, sampled.n, sampled.k), kAmpere, {});
    ASSERT_FALSE(plans.empty());
    for (const GpuGemmPlan& plan : plans) {
      ASSERT_TRUE(plan.tensor_cores && plan.portable);
      const PortableConfig config = plan.portable.value_or(PortableConfig{});
      const PortableTile& tile = kPortableTiles[config.tile];
      EXPECT_LE(tile.shared_bytes(tile.stage_k_bytes, true), 99 << 10);
      EXPECT_LE(config.splits, tile_grid(plan.shape, config).k_stages);
      EXPECT_GE(plan.workspace_bytes,
                config.splits > 1 ? sizeof(float) * config.splits * sampled.m * sampled.n : 0);
    }
  }
}

TEST(Plan, NeedsAWorkspaceOnlyForOperandsThatTmaCannotAddress) {
  GemmProblem problem = dense_problem(100, 200, 64);
  EXPECT_EQ(plan_gpu_gemm(problem, kH100, {}).workspace_bytes, 0U);
  problem.a.values.data += 2;
  const GpuGemmPlan plan = plan_gpu_gemm(problem, kH100, {});
  EXPECT_TRUE(plan.tensor_cores && plan.a_staging == Staging::kRepack && plan.b_staging == Staging::kInPlace);
  EXPECT_EQ(plan.workspace_bytes, 100U * 64 * 2);
}

Operand quantized(Dtype values, Dtype scales, int64_t block_rows, int64_t block_columns) {
  return {{memory.data(), values, 1024, 1}, {memory.data(), scales, 64, 1}, {}, block_rows, block_columns};
}

TEST(Plan, UpcastsOnlyWhatTheTensorCoresCannotTakeAndNeverRounds) {
  const Operand fp8 = quantized(Dtype::kFloat8E4m3, Dtype::kFloat32, 128, 128);
  const Operand nvfp4 = quantized(Dtype::kFloat4Pair, Dtype::kFloat8E4m3, 1, 16);
  const Operand bf16{{memory.data(), Dtype::kBfloat16, 1024, 1}};
  const Operand fp16{{memory.data(), Dtype::kFloat16, 1024, 1}};
  const auto plan = [](const Operand& a, const Operand& b) {
    GemmProblem problem = dense_problem(2048, 256, 1024);
    problem.a = a;
    problem.b = b;
    return plan_gpu_gemm(problem, kH100, {});
  };
  const auto route = [&](const Operand& a, const Operand& b) {
    const GpuGemmPlan chosen = plan(a, b);
    return std::tuple(chosen.shape.dtype, chosen.shape.scaled(), chosen.a_staging, chosen.b_staging);
  };
  using enum Staging;
  EXPECT_EQ(route(fp8, fp8), std::tuple(Dtype::kFloat8E4m3, true, kInPlace, kInPlace));
  EXPECT_EQ(route(fp16, fp8), std::tuple(Dtype::kFloat16, true, kInPlace, kUpcast));
  EXPECT_EQ(route(bf16, nvfp4), std::tuple(Dtype::kBfloat16, false, kInPlace, kApplyScales));
  EXPECT_EQ(route(fp8, nvfp4), std::tuple(Dtype::kBfloat16, true, kUpcast, kApplyScales));
  EXPECT_EQ(route(fp16, quantized(Dtype::kFloat8E4m3, Dtype::kFloat8E8m0, 1, 32)),
            std::tuple(Dtype::kFloat32, false, kDequantize, kDequantize));
  EXPECT_FALSE(plan(bf16, quantized(Dtype::kFloat4Pair, Dtype::kFloat32, 1, 8)).tensor_cores);
  EXPECT_EQ(plan(fp8, fp8).workspace_bytes, 0U);
  EXPECT_EQ(plan(bf16, nvfp4).workspace_bytes, 256U * 1024 * 2);
}

TEST(Plan, ReadsNarrowWeightsInPlaceForFewRowsAndWheneverNoCopyWouldBeExact) {
  const Operand bf16{{memory.data(), Dtype::kBfloat16, 1024, 1}};
  const Operand fp8 = quantized(Dtype::kFloat8E4m3, Dtype::kFloat32, 128, 128);
  const Operand mxfp4 = quantized(Dtype::kFloat4Pair, Dtype::kFloat8E8m0, 1, 32);
  Operand transposed = fp8;
  transposed.values = fp8.values.transposed();
  const auto form = [](int64_t m, const Operand& a, const Operand& b, const Options& options = {}) {
    GemmProblem problem = dense_problem(m, 256, 1024);
    problem.a = a;
    problem.b = b;
    const GpuGemmPlan plan = plan_gpu_gemm(problem, kH100, options);
    EXPECT_TRUE(!plan.shape.swapped() || plan.workspace_bytes == 0);
    return plan.shape.weight_form;
  };
  using enum WeightForm;
  EXPECT_EQ(form(16, bf16, mxfp4), kFp4);
  EXPECT_EQ(form(16, fp8, quantized(Dtype::kFloat4Pair, Dtype::kFloat8E4m3, 1, 16)), kFp4By16);
  EXPECT_EQ(form(16, bf16, fp8), kFp8);
  EXPECT_EQ(form(16, fp8, fp8), kNone);
  EXPECT_EQ(form(16, fp8, transposed), kFp8Transposed);
  EXPECT_EQ(form(4096, bf16, mxfp4), kFp4);
  EXPECT_EQ(form(4096, bf16, fp8), kNone);
  EXPECT_EQ(form(4096, bf16, fp8, {.batch_invariant = true}), kFp8);
  EXPECT_EQ(form(4096, fp8, quantized(Dtype::kFloat4Pair, Dtype::kFloat32, 1, 32)), kFp4);
}

GemmProblem grouped_problem(int64_t groups, int64_t rows_each, const Operand& a, const Operand& b) {
  GemmProblem problem = dense_problem(groups * rows_each, 4096, 1024);
  problem.a = a;
  problem.b = b;
  problem.b.values.batch_strides.inner = problem.n * problem.k;
  problem.batch_sizes.inner = groups;
  problem.groups = {.layout = GroupLayout::kOffsets, .count = groups};
  return problem;
}

TEST(Plan, GroupsTakeATileThatFitsTheirRowsAndNeverACopyOfTheWeights) {
  const Operand fp8 = quantized(Dtype::kFloat8E4m3, Dtype::kFloat32, 128, 128);
  const Operand mxfp4 = quantized(Dtype::kFloat4Pair, Dtype::kFloat8E8m0, 1, 32);
  const Operand bf16{{memory.data(), Dtype::kBfloat16, 1024, 1}};
  const auto tile = [](int64_t rows_each, const Operand& a, const Operand& b) {
    const GpuGemmPlan plan = plan_gpu_gemm(grouped_problem(32, rows_each, a, b), kH100, {});
    EXPECT_TRUE(plan.tensor_cores && plan.shape.grouped() && plan.workspace_bytes == 0);
    return kTiles[plan.config.tile];
  };
  EXPECT_EQ(tile(4096, fp8, fp8).rows, 128);
  EXPECT_GE(tile(4096, bf16, bf16).accumulators(), 128);
  EXPECT_LE(tile(4, bf16, mxfp4).rows, 16);
  EXPECT_TRUE(tile(4096, bf16, mxfp4).swapped());
  Operand misaligned = bf16;
  misaligned.values.data += 2;
  EXPECT_FALSE(plan_gpu_gemm(grouped_problem(32, 4, bf16, misaligned), kH100, {}).tensor_cores);
}

// A GEMM of the tile's family and role, whose result is a whole number of tiles.
GemmProblem sample_problem_for(const Tile& tile, std::mt19937& random) {
  const int64_t m = tile.rows * sample_size(random, tile.swapped() ? 4 : 32);
  const int64_t n = tile.columns * sample_size(random, 256);
  const int64_t k = 128 * sample_size(random, 128);
  GemmProblem problem = dense_problem(m, n, k);
  const Operand fp8 = quantized(Dtype::kFloat8E4m3, Dtype::kFloat32, 128, 128);
  if (tile.scaled()) problem.a = problem.b = fp8;
  if (tile.swapped()) problem.b = quantized(Dtype::kFloat4Pair, Dtype::kFloat32, 1, 32);
  if (tile.mixed()) problem.b = quantized(Dtype::kInt4Pair, Dtype::kBfloat16, 1, 128);
  if (tile.family == Family::kSwapped && !tile.grouped() && random() % 2 == 0) {
    problem.a = problem.b = fp8;
    problem.b.values = fp8.values.transposed();
  }
  if (tile.grouped()) {
    problem.groups = {.layout = GroupLayout::kOffsets, .count = sample_size(random, 64)};
    problem.batch_sizes.inner = problem.groups.count;
    problem.m *= problem.groups.count;
  }
  if (tile.fast_accum) problem.a = problem.b = quantized(Dtype::kFloat8E4m3, Dtype::kFloat32, 1, k);
  problem.fast_accum = tile.fast_accum;
  if (tile.quantizes) {
    problem.epilogue.activation.kind = tile.allows_gate() ? ActivationKind::kSwiglu : ActivationKind::kGelu;
    problem.b_up = problem.b;
    problem.out.dtype = Dtype::kFloat8E4m3;
    problem.out_scales = {memory.data(), Dtype::kFloat32, n / 128, 1};
  }
  return problem;
}

// A tile that is never picked costs build time and binary size for nothing, and should leave its table.
template <class IsPicked>
bool is_ever_picked(const Tile& like, IsPicked&& is_picked) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 20000; ++trial) {
    if (is_picked(sample_problem_for(like, random))) return true;
  }
  return false;
}

TEST(Plan, PicksEveryHopperTileForSomeGemm) {
  for (int index = 0; index < kTileCount; ++index) {
    const auto is_picked = [&](const GemmProblem& problem) {
      if (problem.out_scales.present() && !gpu_gemm_quantizes_result(problem, kH100, {})) return false;
      const GpuGemmPlan plan = plan_gpu_gemm(problem, kH100, {});
      return plan.tensor_cores && plan.config.tile == index;
    };
    EXPECT_TRUE(is_ever_picked(kTiles[index], is_picked)) << name_of(HopperConfig{.tile = index});
  }
}

TEST(Plan, PicksEveryPortableTileForSomeGemm) {
  for (int index = 0; index < kPortableTileCount; ++index) {
    const PortableTile& tile = kPortableTiles[index];
    const auto is_picked = [&](const GemmProblem& problem) {
      const auto config = plan_gpu_gemm(problem, kAmpere, {}).portable;
      return config && config->tile == index;
    };
    const Family family = tile.scaled() ? Family::kScaled : Family::kDense;
    EXPECT_TRUE(is_ever_picked({.family = family, .rows = tile.rows, .columns = tile.columns}, is_picked))
        << index;
  }
}

TEST(Plan, FitsATilesHeightOnlyWhereDenseTilesWouldWasteRows) {
  EXPECT_EQ(plan_gpu_gemm(dense_problem(777, 4096, 3072), kH100, {}).shape.fitted_rows, 200);
  EXPECT_FALSE(plan_gpu_gemm(dense_problem(4096, 4096, 4096), kH100, {}).shape.fitted());
  EXPECT_FALSE(
      plan_gpu_gemm(dense_problem(777, 4096, 3072), kH100, {.batch_invariant = true}).shape.fitted());
}

TEST(Plan, GroupsThatArePaddedToAnAlignmentAreNoMoreThanTheirBlocks) {
  const Operand fp8 = quantized(Dtype::kFloat8E4m3, Dtype::kFloat32, 128, 128);
  GemmProblem problem = grouped_problem(128, 8, fp8, fp8);
  problem.groups.layout = GroupLayout::kRowIds;
  problem.groups.alignment = 128;
  EXPECT_EQ(plan_gpu_gemm(problem, kH100, {}).shape.batch_inner, 8);
}

TEST(Plan, ARepackedOperandIsAddressable) {
  for (const Dtype dtype : {Dtype::kFloat16, Dtype::kFloat32}) {
    for (const auto& [row_stride, column_stride] : {std::pair{77, 1}, {1, 101}, {0, 1}, {-154, -2}, {3, 0}}) {
      const Matrix operand{memory.data() + 4, dtype, row_stride, column_stride, {0, 9999}};
      const Repacked copy = repacked_layout(operand, 101, 77, {3, 2});
      EXPECT_EQ(tma_major(copy.matrix, 101, 77), copy.major);
      const Matrix& layout = copy.matrix;
      const int64_t last = 2 * layout.batch_strides.outer + layout.batch_strides.inner +
                           100 * layout.row_stride + 76 * layout.column_stride;
      EXPECT_LT(static_cast<size_t>(last * size_of(dtype)), copy.bytes);
    }
  }
}

TEST(CostModel, SpreadsOneRowOverTheChipAndGivesLargeGemmsLargeTiles) {
  const HopperConfig decode = plan_gpu_gemm(dense_problem(1, 1024, 16384), kH100, {}).config;
  EXPECT_GT(decode.cluster.splits, 1);
  const HopperConfig large = plan_gpu_gemm(dense_problem(8192, 8192, 8192), kH100, {}).config;
  EXPECT_GE(kTiles[large.tile].rows * kTiles[large.tile].columns, 128 * 256);
}

}  // namespace
}  // namespace ridgeline
