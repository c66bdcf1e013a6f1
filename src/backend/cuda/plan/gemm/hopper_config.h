// The Hopper GEMM's configurations: which are legal for a shape, and how each lays out shared memory.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/plan/gemm/scheduler.h"
#include "backend/cuda/plan/gemm/shape.h"
#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "core/dtype.h"

namespace ridgeline {

inline constexpr int kMaxStages = 18;

// Byte offsets into a block's shared memory. Stages start at 0, each with A and then B.
struct SharedLayout {
  int a_bytes;
  int stage_bytes;
  int store_slots;
  int pair_table;
  int partial_sums;
  int bias;
  int scales;
  int scale_tables;
  int weight_scales;
  int pipeline_barriers;  // For each stage: full, then empty.
  int bias_barriers;      // Full and empty barriers of the bias pipeline.
  int scale_barriers;     // Full and empty barriers of the scale pipeline.
  int warp_barriers;      // For each consumer warp: one for each store slot, then one for partial sums.
  int work_barriers;
  int work_entries;
  int total;
};

// A scaled tile's scales for one chunk of kChunkStages stages, as floats: A's row by row, and then B's stage
// by stage.
struct ScaleLayout {
  int b_entries;  // B's scales in a stage: one for each column, or for each group of columns.
  int b_pitch;
  int chunk_bytes;
  int chunks;
};

// A swapped tile's scales, in 4-byte words.
struct WordLayout {
  int per_stage;  // A's scales in a stage.
  int b_words;    // B's scales for one row and stage.
  int per_warp;   // A warp's table of B's scales, and then the slots that they are copied into.
};

// The weights' scales and zero points in a stage of a mixed tile, in bytes. Each has room for two boxes of
// half of the tile's columns, which a gate's halves take. Otherwise one box has all the columns.
struct WeightScaleLayout {
  int groups;
  int scale_half;
  int zero_half;

  RL_HOST_DEVICE int zeros() const { return 2 * scale_half; }
  RL_HOST_DEVICE int stage_bytes() const { return 2 * (scale_half + zero_half); }
};

struct HopperConfig {
  int tile = 0;  // Index into kTiles.
  ClusterShape cluster;
  bool resident_b = false;  // Each stage is loaded with B once and keeps it.
  int stages = 0;
  int clusters = 0;  // The number of clusters in the grid.
  int band_height = 1;
};

TileGrid tile_grid(const GemmShape& shape, const Tile& tile);

// Rows of A that a stage holds. With few rows, wgmma multiplies whatever follows them in shared memory, into
// rows that are not stored.
int loaded_a_rows(const GemmShape& shape, const Tile& tile, ClusterShape cluster);

// The size of an entry in a grouped tile's pipeline of work items, which may end in the indices of its source
// rows.
int work_entry_bytes(const GemmShape& shape, const Tile& tile);

ScaleLayout scale_layout(const GemmShape& shape, const HopperConfig& config);
WordLayout word_layout(const GemmShape& shape, const Tile& tile);
WeightScaleLayout weight_scale_layout(const GemmShape& shape, const Tile& tile);
SharedLayout shared_layout(const GemmShape& shape, const HopperConfig& config);

// Whether B is large and read only once, as a weight is in decoding. It should then not push the activations
// and results out of L2.
bool streams_b(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu);

std::vector<HopperConfig> legal_configs(const GemmShape& shape, const Gpu& gpu);

std::string name_of(const HopperConfig& config);

}  // namespace ridgeline
