// The compiled tiles of attention on Hopper. This table drives compilation, selection and the tests.
#pragma once

#include <array>

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "problem/attention/mask_summary.h"

namespace ridgeline {

inline constexpr int kFewestKeysInBox = 8;  // Smaller pages are gathered without TMA.
// Operands lie in shared memory as swizzle atoms of this width.
inline constexpr int kAtomColumns = kStageKBytes / 2;
inline constexpr int kUnitColumns = 8;  // The swizzle permutes units of 16 bytes.
inline constexpr int kAttentionWorkStages = 4;
inline constexpr int kTotalQuads = 2;

// Byte offsets into a block's shared memory, which starts with the stages of the Q pipeline.
struct AttentionLayout {
  int keys;
  int values;
  int row_tables;  // The K loader and the V loader each have a table of the addresses of a KV block's rows.
  int reduction_buffer;
  int probabilities;  // Where a wide tile's first consumer hands them to the others.
  int work;           // The work pipeline's stages, and a step's two items, which wait there to be published.
  // The barriers of the work, Q, K and V pipelines, and then of the DSMEM reduction buffer or the
  // probabilities.
  int barriers;
  int total;
};

// How a tile keeps the tensor cores busy during its softmaxes.
enum class Overlap : uint8_t {
  // In the first two modes a consumer's softmax overlaps its own PV GEMM, and the consumers ping-pong through
  // one phase: issuing the GEMMs, or computing the exponentials.
  kPingPongGemms,
  kPingPongExponentials,
  // The softmax overlaps only other consumers' GEMMs. Scores and probabilities then share their registers.
  kAmongConsumers,
};

enum class AttentionKind : uint8_t {
  kUsual,
  kFp8Scores,  // Q and K are in FP8. V and the probabilities have 16 bits, so that long sums stay accurate.
  // For heads whose accumulators do not fit one consumer. The first consumer computes the probabilities of 64
  // rows, and two others each multiply them by half of V's columns.
  kWide,
  kFp8Cache,  // Reads FP8 pages straight into registers, on any GPU. Its tiles are in portable_tiles.h.
};

// A wide tile's thread hands over its probabilities as 16-bit values, and a rescale factor for each of its
// rows.
inline constexpr int kHandedFactorBytes = 8;

// A tile runs any problem whose head_dim and head_dim_v are at most its own.
struct AttentionTile {
  AttentionKind kind = AttentionKind::kUsual;
  int head_dim;    // A multiple of 16.
  int head_dim_v;  // A multiple of 8.
  int keys;
  int stages;  // K and V each have a pipeline of this many stages. A wide tile's share them.
  int query_stages = 1;
  bool holds_queries = false;  // Whether Q is held in registers.
  bool takes_mask = false;     // Whether the tile has the registers for a block of an attention mask.
  bool needs_mask = false;     // Whether another tile of its size is faster without a mask.
  int consumers = 2;
  int blocks_per_sm = 1;
  Overlap overlap = Overlap::kPingPongGemms;
  int reduction_buffer_parts = 0;  // The number of partial results that the DSMEM reduction buffer holds.

  constexpr bool wide() const { return kind == AttentionKind::kWide; }
  constexpr int rows() const {
    if (kind == AttentionKind::kFp8Cache) return kWarpRows;
    return wide() ? kMmaRows : consumers * kMmaRows;
  }
  // The width of Q and K in 16-bit columns. Their loaders take two FP8 values as one.
  constexpr int key_columns() const { return kind == AttentionKind::kFp8Scores ? head_dim / 2 : head_dim; }
  constexpr int threads() const { return (consumers + 1) * kWarpgroupSize; }
  constexpr int key_atoms() const { return ceil_div(key_columns(), kAtomColumns); }
  constexpr int value_atoms() const { return ceil_div(head_dim_v, kAtomColumns); }
  constexpr int value_stages() const { return wide() ? stages / 2 : stages; }
  constexpr int key_stages() const { return wide() ? stages - value_stages() : stages; }
  constexpr int query_bytes() const { return key_atoms() * rows() * kStageKBytes; }
  constexpr int key_bytes() const { return key_atoms() * keys * kStageKBytes; }
  // Where a wide tile's V is a view of K, its stages serve as more of K's.
  constexpr int value_bytes() const { return wide() ? key_bytes() : value_atoms() * keys * kStageKBytes; }

  // A KV split's partial result for one row is a "part", made of quads of fp32. Quad 4j + c has the
  // accumulators of columns 16j + 2c, the next, and the two that are 8 further on, as one thread holds them.
  // The last two quads both have the SoftmaxTotal, since L2 is slow to write half of a sector.
  constexpr int part_quads() const { return ceil_div(head_dim_v, 16) * 4 + kTotalQuads; }
  constexpr int part_bytes() const { return part_quads() * 16; }

  constexpr AttentionLayout layout() const {
    constexpr int kWordBytes = 8;  // The size of an address, and of a barrier.
    AttentionLayout offsets{.keys = query_stages * query_bytes()};
    offsets.values = offsets.keys + key_stages() * key_bytes();
    offsets.row_tables = offsets.values + value_stages() * value_bytes();
    offsets.reduction_buffer = offsets.row_tables + 2 * keys * kWordBytes;
    offsets.probabilities = offsets.reduction_buffer + reduction_buffer_parts * part_bytes();
    offsets.work = offsets.probabilities + (wide() ? kWarpgroupSize * (keys + kHandedFactorBytes) : 0);
    offsets.barriers = offsets.work + (kAttentionWorkStages + 2) * static_cast<int>(sizeof(AttentionWork));
    offsets.total =
        offsets.barriers +
        2 * (kAttentionWorkStages + query_stages + key_stages() + value_stages() + 1) * kWordBytes;
    return offsets;
  }
};

// The rows of each kind are sorted by head_dim. A block of 80 keys holds a text prompt's 77. Small heads are
// bound by their softmax, which more consumers hide. A tile with one consumer is for decoding.
inline constexpr std::array kAttentionTiles = {
    AttentionTile{
        .head_dim = 48, .head_dim_v = 40, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{.head_dim = 48,
                  .head_dim_v = 40,
                  .keys = 128,
                  .stages = 4,
                  .query_stages = 2,
                  .holds_queries = true,
                  .overlap = Overlap::kPingPongExponentials},
    AttentionTile{
        .head_dim = 48, .head_dim_v = 40, .keys = 80, .stages = 4, .query_stages = 2, .consumers = 4},
    AttentionTile{.head_dim = 48,
                  .head_dim_v = 40,
                  .keys = 128,
                  .stages = 4,
                  .query_stages = 2,
                  .consumers = 4,
                  .overlap = Overlap::kAmongConsumers},
    AttentionTile{
        .head_dim = 64, .head_dim_v = 64, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{.head_dim = 64,
                  .head_dim_v = 64,
                  .keys = 128,
                  .stages = 5,
                  .query_stages = 2,
                  .holds_queries = true,
                  .overlap = Overlap::kPingPongExponentials},
    AttentionTile{
        .head_dim = 64, .head_dim_v = 64, .keys = 128, .stages = 4, .query_stages = 2, .consumers = 3},
    AttentionTile{.head_dim = 64,
                  .head_dim_v = 64,
                  .keys = 128,
                  .stages = 2,
                  .holds_queries = true,
                  .consumers = 1,
                  .blocks_per_sm = 2,
                  .reduction_buffer_parts = 32},
    AttentionTile{
        .head_dim = 80, .head_dim_v = 80, .keys = 80, .stages = 3, .query_stages = 3, .takes_mask = true},
    AttentionTile{.head_dim = 80, .head_dim_v = 80, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.head_dim = 96, .head_dim_v = 96, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.head_dim = 128, .head_dim_v = 128, .keys = 96, .stages = 3, .query_stages = 2},
    AttentionTile{.head_dim = 128, .head_dim_v = 128, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.head_dim = 128,
                  .head_dim_v = 128,
                  .keys = 128,
                  .stages = 2,
                  .query_stages = 2,
                  .takes_mask = true,
                  .needs_mask = true},
    AttentionTile{.head_dim = 128, .head_dim_v = 128, .keys = 176, .stages = 2},
    AttentionTile{.head_dim = 128,
                  .head_dim_v = 128,
                  .keys = 64,
                  .stages = 2,
                  .holds_queries = true,
                  .takes_mask = true,
                  .consumers = 1,
                  .blocks_per_sm = 2,
                  .reduction_buffer_parts = 32},
    AttentionTile{.head_dim = 160, .head_dim_v = 160, .keys = 96, .stages = 2, .takes_mask = true},
    AttentionTile{.head_dim = 192, .head_dim_v = 128, .keys = 128, .stages = 2},
    AttentionTile{.head_dim = 192, .head_dim_v = 192, .keys = 96, .stages = 2},
    AttentionTile{.head_dim = 256, .head_dim_v = 256, .keys = 64, .stages = 2, .takes_mask = true},
    AttentionTile{.head_dim = 256, .head_dim_v = 256, .keys = 80, .stages = 2},
    AttentionTile{.kind = AttentionKind::kWide,
                  .head_dim = 576,
                  .head_dim_v = 512,
                  .keys = 64,
                  .stages = 2,
                  .takes_mask = true,
                  .consumers = 3},
    AttentionTile{.kind = AttentionKind::kFp8Scores,
                  .head_dim = 128,
                  .head_dim_v = 128,
                  .keys = 128,
                  .stages = 4,
                  .holds_queries = true},
};

inline constexpr int kAttentionTileCount = static_cast<int>(kAttentionTiles.size());

}  // namespace ridgeline
