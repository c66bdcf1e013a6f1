// The Hopper GEMM's configurations: which are legal for a product, and what each needs.
#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "plan/gemm/scheduler.h"
#include "plan/gemm/tiles.h"
#include "plan/gpu.h"

namespace ridgeline {

inline constexpr int kMaxStages = 18;
inline constexpr int kLineBytes = 128;

constexpr uint8_t pitch_alignment(int64_t pitch, Dtype dtype) {
  return static_cast<uint8_t>(std::gcd(pitch * size_of(dtype), int64_t{kLineBytes}));
}

// How a grouped tile comes by A's rows.
enum class RowSource : uint8_t {
  kInOrder,
  kGathered,  // Through indices.
  kCopied,    // A pass before it puts their values in order, and only their scales are gathered.
};

// Everything about a product that the choice of configuration depends on. With groups, `m` and `batch_inner`
// are only a guess: the rows of a group, and how many groups have any.
struct HopperShape {
  int m = 0;
  int n = 0;
  int k = 0;
  int batch_outer = 1;
  int batch_inner = 1;
  int sm_limit = 0;
  int a_repeats = 1;
  Dtype dtype = Dtype::kBfloat16;  // kFloat32 multiplies as TF32.
  // Of a result that leaves through TMA. Other than `dtype` only if that is FP8.
  Dtype store_type = Dtype::kBfloat16;
  Family family = Family::kDense;
  Role role = Role::kWhole;
  RowSource rows = RowSource::kInOrder;
  WeightForm weight_form = WeightForm::kNone;
  // The largest power of two, up to the default, such that each aligned run of so many of B's rows has one
  // scale.
  uint8_t b_scale_run = kLongestScaleRun;
  uint8_t b_scale_words = 0;  // The most that a row's scales for one swapped stage can touch.
  Major a_major = Major::kK;
  Major b_major = Major::kK;
  // The largest power of two, up to a cache line, that divides each matrix's pitch in bytes.
  uint8_t a_alignment = kLineBytes;
  uint8_t b_alignment = kLineBytes;
  uint8_t out_alignment = kLineBytes;
  bool gated = false;
  bool heavy_epilogue = false;  // An activation with an exponential, or a result that TMA cannot store.
  bool residual = false;
  bool batch_invariant = false;

  bool scaled() const { return family == Family::kScaled; }
  bool swapped() const { return family == Family::kSwapped; }
  bool grouped() const { return role != Role::kWhole; }
  int k_stages() const { return ceil_div(k, stage_depth(dtype, weight_form)); }
  // A's part of a stage is this many slabs, each kStageDepthBytes deep.
  int a_slabs() const { return stage_depth(dtype, weight_form) * size_of(dtype) / kStageDepthBytes; }
  double b_bytes() const { return 1.0 * n * k * kStageDepthBytes / stage_depth(dtype, weight_form); }
  bool operator==(const HopperShape&) const = default;
};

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
  int ring_barriers;   // For each stage: full, then empty.
  int bias_barriers;   // The same for the bias.
  int scale_barriers;  // And for the scales.
  int warp_barriers;   // For each consumer warp: one for each store slot, then one for partial sums.
  int work_barriers;
  int work_entries;
  int total;
};

// A chunk's scales, as floats: A's row by row, and then B's stage by stage.
struct ScaleLayout {
  int b_entries;  // For a stage: one for each column, or for each group of them.
  int b_pitch;
  int chunk_bytes;
  int chunks;
};

// A swapped tile's scales, in 4-byte words.
struct WordLayout {
  int per_stage;  // A's.
  int b_words;    // For one row and stage.
  int per_warp;   // B's: a table, and then the slots that they are copied into.
};

struct HopperConfig {
  int tile = 0;  // Index into kTiles.
  ClusterShape cluster;
  bool resident_b = false;  // Each stage is loaded with B once and keeps it.
  int stages = 0;
  int clusters = 0;  // The grid.
  int band_height = 1;
};

TileGrid tile_grid(const HopperShape& shape, const Tile& tile);

// Rows of A that a stage holds. With few rows, wgmma multiplies whatever follows them in shared memory, into
// rows that are not stored.
int loaded_a_rows(const HopperShape& shape, const Tile& tile, ClusterShape cluster);

// Of an entry in a grouped tile's ring of work items, which may end in the sources of its rows.
int work_entry_bytes(const HopperShape& shape, const Tile& tile);

ScaleLayout scale_layout(const HopperShape& shape, const HopperConfig& config);
WordLayout word_layout(const HopperShape& shape, const Tile& tile);
SharedLayout shared_layout(const HopperShape& shape, const HopperConfig& config);

// Whether B is large and read only once, as a weight is in decoding. It should then not push the activations
// and results out of L2.
bool streams_b(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu);

std::vector<HopperConfig> legal_configs(const HopperShape& shape, const Gpu& gpu);

std::string name_of(const HopperConfig& config);

}  // namespace ridgeline
