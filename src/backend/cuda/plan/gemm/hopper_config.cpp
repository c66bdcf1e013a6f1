#include "backend/cuda/plan/gemm/hopper_config.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "backend/cuda/plan/gemm/tiles.h"
#include "core/error.h"

namespace ridgeline {
namespace {

constexpr int kBarrierBytes = 8;
constexpr int kFloatBytes = 4;
constexpr int kVectorBytes = 16;
constexpr int kSwizzleRows = 8;
constexpr int kMinStages = 3;
constexpr int kBoxAlignment = 128;  // Of where TMA writes a box in shared memory.

enum class TileOrder : uint8_t {
  kBands,  // Down the columns of a band of rows.
  kRows,
  // Row by row, with each block staying on one column of tiles. The pipeline holds all of K a whole number of
  // times, so B is loaded once.
  kResidentB,
};

bool tile_suits(const GemmShape& shape, const Tile& tile) {
  if (shape.family != tile.family || shape.role != tile.role || shape.quantizes != tile.quantizes)
    return false;
  if (tile.fast_accum && !shape.fast_accum) return false;
  if (tile.swapped()) {
    // The number of consumers that share K decides the result's bits. With one consumer they equal a scaled
    // tile's.
    const int invariant_ways = tile.mixed() || shape.weight_form == WeightForm::kFp8Transposed ? 1 : 2;
    return has_swapped_kernel(tile, shape.dtype, shape.weight_form) &&
           (!shape.batch_invariant || tile.ways() == invariant_ways);
  }
  if (size_of(shape.dtype) != (shape.scaled() ? 1 : 2) && !tile.all_types) return false;
  if (shape.gated && !tile.allows_gate()) return false;
  if (tile.short_of_registers() &&
      (shape.b_rows_per_scale < tile.scale_group() || shape.column_scales_at_end))
    return false;
  return shape.b_major == Major::kK || tile.allows_mn_major_b(shape.gated);
}

bool cluster_suits(const GemmShape& shape, const Tile& tile, const TileGrid& grid, ClusterShape cluster) {
  if (cluster.size() > std::min(kMaxClusterSize, shape.sm_limit)) return false;
  if (shape.fitted()) {
    if (cluster.splits > 1 || cluster.tiles() > 2 || grid.tile_rows % (kSwizzleRows * cluster.columns) != 0)
      return false;
  } else if (tile.swapped() && cluster.tiles() > 1) {
    // A swapped tile shares only A, and only if no scales come with it.
    if (!tile.multicasts() || is_float8(shape.dtype) || cluster != ClusterShape{1, 2, 1}) return false;
  }
  // Only TMA can multicast.
  if (shape.grouped() && (cluster.tiles() > 2 || (shape.rows == RowSource::kGathered && cluster.columns > 1)))
    return false;
  if (grid.m <= grid.tile_rows * (cluster.rows - 1)) return false;
  if (grid.n <= grid.tile_columns * (cluster.columns - 1)) return false;
  if (tile.columns % (kSwizzleRows * cluster.rows) != 0) return false;
  // Splitting K reorders a row's sum, and whether it pays depends on the number of rows.
  return cluster.splits == 1 ||
         (!shape.batch_invariant && tile.allows_split() && cluster.splits <= grid.k_stages);
}

// The size of the DSMEM reduction buffer. In split-K, one block of the cluster reduces each consumer warp's
// rows, and receives the other blocks' partial sums.
int partial_sum_bytes(const GemmShape& shape, const Tile& tile, int splits) {
  if (tile.tall())
    return ceil_div(tile.consumer_warps(), splits) * (splits - 1) * kWarpRows * tile.rows * kFloatBytes;
  if (tile.swapped()) {
    // In a swapped tile, the reducing block's own partial sums go through the buffer too.
    return round_up(tile.columns / kWarpRows, splits) * tile.ways() * kWarpRows * tile.rows * kFloatBytes;
  }
  const int warps_per_consumer = kMmaRows / kWarpRows;
  const int rows = tile.grouped() ? tile.rows : std::min(shape.m, tile.rows);
  const int whole_consumers = rows / tile.consumer_rows();
  const int rest = rows % tile.consumer_rows();
  const int warps =
      whole_consumers * warps_per_consumer + std::min(ceil_div(rest, kWarpRows), warps_per_consumer);
  return ceil_div(warps, splits) * (splits - 1) * tile.accumulators() * kWarpSize * kFloatBytes;
}

int most_stages(const GemmShape& shape, HopperConfig config, int shared_bytes) {
  config.stages = kMinStages;
  const SharedLayout layout = shared_layout(shape, config);
  if (layout.total > shared_bytes) return 0;
  config.stages = std::min(
      kMaxStages, kMinStages + (shared_bytes - layout.total) / (layout.stage_bytes + 2 * kBarrierBytes));
  // More stages need more scales too.
  while (shape.family != Family::kDense && shared_layout(shape, config).total > shared_bytes) --config.stages;
  return config.stages - config.stages % kTiles[config.tile].ways();
}

// Using only half of the shared memory lets the next launch run its prologue beside this one (PDL), and is
// enough for narrow tiles.
int streaming_stages(const GemmShape& shape, const HopperConfig& config, int64_t loads) {
  const Tile& tile = kTiles[config.tile];
  const int enough_stages = tile.swapped() ? 6 : 9;
  const int in_half = tile.light() ? most_stages(shape, config, kHalfSharedBytes) : 0;
  const int64_t stages = std::clamp<int64_t>(loads, 2, in_half >= enough_stages ? in_half : config.stages);
  return round_up(static_cast<int>(stages), tile.ways());
}

// With a few rows a group, more weights in flight only lengthen the queue in which the loads of rows and
// scales wait.
int grouped_stages(const GemmShape& shape, const HopperConfig& config) {
  constexpr int kEnoughBytes = 64 << 10;
  if (!shape.scaled() || shape.m > kWarpRows) return config.stages;
  return std::min(config.stages,
                  std::max(kMinStages, kEnoughBytes / (kTiles[config.tile].columns * kStageKBytes)));
}

// The tiles in flight read least when their patch is square, and a power of two lines up with the chip's
// groups of SMs. A little more than one band is better taken as one.
int band_height(const Tile& tile, const HopperConfig& config, ClusterCounts counts) {
  const double aspect =
      static_cast<double>(tile.columns * config.cluster.columns) / (tile.rows * config.cluster.rows);
  const auto square =
      static_cast<int>(std::bit_floor(1 + static_cast<unsigned>(std::sqrt(2 * config.clusters * aspect))));
  return 2 * counts.rows <= 3 * square && !tile.grouped() ? counts.rows : square;
}

bool keep_b_resident(const GemmShape& shape, ClusterCounts counts, HopperConfig& config) {
  config.resident_b = true;
  config.clusters -= config.clusters % counts.columns;
  config.stages -= config.stages % shape.k_stages();
  const bool one_matrix = shape.batch_outer == 1 && shape.batch_inner == 1;
  return one_matrix && config.clusters > 0 && config.stages >= kMinStages &&
         ceil_div(counts.steps, config.clusters) > config.stages / shape.k_stages();
}

// TMA fetches a row's next stage into L2 too. Where results fill L2, or stages are slow, an evict-first line
// is evicted before it is used, which costs up to 12%.
bool streams_grouped_b(const GemmShape& shape, double l2_bytes) {
  const double row_bytes = shape.k * size_of(shape.dtype) + 1.0 * shape.n * kFloatBytes;
  const double weights = shape.b_bytes() * shape.batch_inner;
  return shape.m <= kMmaRows && 3 * row_bytes * shape.m * shape.batch_inner < l2_bytes &&
         8 * weights > l2_bytes && (!shape.swapped() || weights < l2_bytes);
}

// Completes a configuration, if it is legal and differs from those of the orders before it.
std::optional<HopperConfig> make_config(const GemmShape& shape, const Gpu& gpu, int tile_index,
                                        ClusterShape cluster, TileOrder order) {
  const Tile& tile = kTiles[tile_index];
  const TileGrid grid = tile_grid(shape, tile);
  if (!tile_suits(shape, tile) || !cluster_suits(shape, tile, grid, cluster)) return std::nullopt;

  const ClusterCounts counts = count_clusters(grid, cluster);
  const int resident = std::min(gpu.resident_clusters[cluster.size()], shape.sm_limit / cluster.size());
  // There is one DSMEM reduction buffer, so a split-K cluster takes one step, unless groups prove larger than
  // the guess.
  if (resident == 0 || (cluster.splits > 1 && counts.steps > resident)) return std::nullopt;

  HopperConfig config{.tile = tile_index, .cluster = cluster, .clusters = std::min(counts.steps, resident)};
  config.stages = most_stages(shape, config, kHopperSharedBytes);
  if (config.stages == 0) return std::nullopt;
  if (shape.grouped()) {
    // Any group may turn out to be large.
    config.clusters = resident;
    config.stages = grouped_stages(shape, config);
    config.band_height = band_height(tile, config, counts);
    return order == TileOrder::kBands ? std::optional(config) : std::nullopt;
  }
  if (order == TileOrder::kResidentB)
    return !tile.swapped() && keep_b_resident(shape, counts, config) ? std::optional(config) : std::nullopt;

  const int64_t loads =
      int64_t{ceil_div(counts.steps, config.clusters)} * ceil_div(grid.k_stages, cluster.splits);
  config.stages = streaming_stages(shape, config, loads);
  if (order == TileOrder::kBands) {
    config.band_height = band_height(tile, config, counts);
    if (config.band_height == 1 || counts.columns == 1) return std::nullopt;
  }
  return config;
}

}  // namespace

TileGrid tile_grid(const GemmShape& shape, const Tile& tile) {
  return {.m = shape.m,
          .n = shape.n,
          .k_stages = shape.k_stages(tile),
          .batch_outer = shape.batch_outer,
          .batch_inner = shape.batch_inner,
          .tile_rows = shape.rows_of(tile),
          .tile_columns = shape.gated ? tile.columns / 2 : tile.columns};
}

int loaded_a_rows(const GemmShape& shape, const Tile& tile, ClusterShape cluster) {
  if (tile.swapped() || tile.grouped()) return shape.rows_of(tile);
  const int granule = shape.a_major == Major::kMn ? kMmaRows : kSwizzleRows * cluster.columns;
  return round_up(std::min(shape.m, tile.rows), granule);
}

int work_entry_bytes(const GemmShape& shape, const Tile& tile) {
  // The indices of source rows are read sixteen at a time.
  return kWorkEntryBytes + (shape.rows != RowSource::kInOrder
                                ? round_up(tile.rows, kWarpRows) * static_cast<int>(sizeof(int))
                                : 0);
}

ScaleLayout scale_layout(const GemmShape& shape, const HopperConfig& config) {
  if (!shape.scaled()) return {};
  const Tile& tile = kTiles[config.tile];
  // Such a tile has only the end scales, and one chunk for each of two tiles.
  if (tile.fast_accum) return {1, 2, (tile.rows + tile.columns) * kFloatBytes, 2};
  const int b_entries =
      tile.columns / (shape.b_rows_per_scale >= tile.scale_group() ? tile.scale_group() : 1);
  // Each stage of a chunk starts in another quarter of the banks.
  const int b_pitch = round_up(b_entries - kScalesAtOnce, kWarpSize) + kScalesAtOnce;
  // A pipeline shorter than a chunk leaves room for one more chunk of scales, unless each column has a scale.
  const bool spares_a_chunk = config.stages < kChunkStages && b_entries < tile.columns;
  return {b_entries, b_pitch, kChunkStages * (tile.rows + b_pitch) * kFloatBytes,
          ceil_div(config.stages, kChunkStages) + (spares_a_chunk ? 2 : 1)};
}

WordLayout word_layout(const GemmShape& shape, const Tile& tile) {
  if (!shape.swapped()) return {};
  if (shape.mixed()) return {is_float8(shape.dtype) ? tile.rows : 0, 0, 0};
  const int k_in_stage = stage_k(shape.dtype, shape.weight_form);
  const int b_words = round_up(int{shape.b_scale_words}, kWarpSize / kWarpRows);
  return {is_float8(shape.dtype) ? k_in_stage / kFp8StageK * tile.rows : 0, b_words,
          k_in_stage / scale_block_k(shape.weight_form) * kScaleTablePitch +
              scale_lookahead(shape.weight_form) * b_words * kWarpRows};
}

WeightScaleLayout weight_scale_layout(const GemmShape& shape, const Tile& tile) {
  if (!shape.mixed() || shape.fitted()) return {};
  const int groups =
      shape.weight_form == WeightForm::kFp4
          ? kFp4ScaleRun
          : std::max(1, stage_k(tile, shape.dtype, shape.weight_form) / kUpcastK >> shape.b_group_shift);
  const int in_half = groups * tile.columns / 2;
  return {groups, round_up(in_half * shape.b_scale_bytes, kBoxAlignment),
          shape.b_has_zeros ? round_up(in_half, kBoxAlignment) : 0};
}

SharedLayout shared_layout(const GemmShape& shape, const HopperConfig& config) {
  const Tile& tile = kTiles[config.tile];
  SharedLayout layout{};
  layout.a_bytes = loaded_a_rows(shape, tile, config.cluster) * shape.a_atoms(tile) * kStageKBytes;
  layout.stage_bytes = layout.a_bytes + tile.columns * b_row_bytes(tile, shape.dtype, shape.weight_form);
  layout.store_slots = config.stages * layout.stage_bytes;
  layout.weight_scales =
      layout.store_slots +
      tile.consumer_warps() * (tile.tall() ? kTransposeBytes : tile.store_slots * kSubtileBytes);
  layout.pair_table = layout.weight_scales + config.stages * weight_scale_layout(shape, tile).stage_bytes();
  layout.partial_sums =
      layout.pair_table + (has_pair_table(tile, shape.dtype, shape.weight_form) ? kPairTableBytes : 0);
  layout.bias = layout.partial_sums + partial_sum_bytes(shape, tile, config.cluster.splits);
  layout.scales = layout.bias + (tile.mixed() ? 0 : kBiasStages * tile.columns * kFloatBytes);
  const ScaleLayout scales = scale_layout(shape, config);
  const WordLayout words = word_layout(shape, tile);
  layout.scale_tables =
      layout.scales + scales.chunks * scales.chunk_bytes + config.stages * words.per_stage * kFloatBytes;
  layout.pipeline_barriers = layout.scale_tables + tile.consumer_warps() * words.per_warp * kFloatBytes;
  layout.bias_barriers = layout.pipeline_barriers + 2 * config.stages * kBarrierBytes;
  layout.scale_barriers = layout.bias_barriers + 2 * kBiasStages * kBarrierBytes;
  layout.warp_barriers = layout.scale_barriers + 2 * scales.chunks * kBarrierBytes;
  layout.work_barriers =
      layout.warp_barriers + tile.consumer_warps() * (tile.store_slots + 1) * kBarrierBytes;
  layout.work_entries = round_up(layout.work_barriers + (2 * kWorkStages + 1) * kBarrierBytes, kVectorBytes);
  const int end = tile.grouped() ? layout.work_entries + kWorkStages * work_entry_bytes(shape, tile)
                                 : layout.work_barriers;
  const int end_of_last_a = layout.store_slots - layout.stage_bytes + tile.rows * kStageKBytes;
  layout.total = std::max(end, end_of_last_a);
  return layout;
}

bool streams_b(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu) {
  if (shape.grouped()) return streams_grouped_b(shape, static_cast<double>(gpu.l2_bytes));
  const bool one_pass = shape.m <= shape.rows_of(kTiles[config.tile]) * config.cluster.rows &&
                        shape.batch_outer == 1 && shape.batch_inner == 1;
  return one_pass && 4 * shape.b_bytes() > static_cast<double>(gpu.l2_bytes);
}

std::vector<HopperConfig> legal_configs(const GemmShape& shape, const Gpu& gpu) {
  constexpr ClusterShape kClusters[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {2, 2, 1}, {1, 4, 1},
                                        {1, 1, 2}, {2, 1, 2}, {1, 2, 2}, {1, 1, 3}, {1, 1, 4},
                                        {1, 1, 5}, {1, 1, 6}, {1, 1, 8}};
  std::vector<HopperConfig> configs;
  for (int tile = 0; tile < kTileCount; ++tile) {
    for (const ClusterShape cluster : kClusters) {
      for (const TileOrder order : {TileOrder::kRows, TileOrder::kBands, TileOrder::kResidentB}) {
        if (const auto config = make_config(shape, gpu, tile, cluster, order)) configs.push_back(*config);
      }
    }
  }
  return configs;
}

std::string name_of(const HopperConfig& config) {
  const Tile& tile = kTiles[config.tile];
  std::string name = concatenate(kind_of(tile), ' ', tile.rows, 'x', tile.columns);
  if (tile.ping_pong) name += " ping-pong";
  if (tile.ways() > 1) name += concatenate(' ', tile.ways(), "-way");
  if (config.cluster.tiles() > 1)
    name += concatenate(" multicast ", config.cluster.rows, 'x', config.cluster.columns);
  if (config.cluster.splits > 1) name += concatenate(" split-k ", config.cluster.splits);
  if (config.band_height > 1) name += " banded";
  if (config.resident_b) name += " resident-b";
  return name;
}

}  // namespace ridgeline
