// The compiled tiles of attention on Hopper. This table drives compilation, selection and the tests.
#pragma once

#include <array>

#include "plan/attention/scheduler.h"
#include "plan/gemm/tile.h"
#include "plan/gpu.h"

namespace ridgeline {

inline constexpr int kFewestKeysInBox = 8;                 // Smaller pages are gathered without TMA.
inline constexpr int kSlabColumns = kStageDepthBytes / 2;  // Operands lie in slabs that the swizzle spans.
inline constexpr int kUnitColumns = 8;                     // It moves units of 16 bytes.
inline constexpr int kAttentionWorkStages = 4;

// Byte offsets into a block's shared memory, which starts with the ring of queries.
struct AttentionLayout {
  int keys;
  int values;
  int row_tables;  // For the loaders of keys and of values: where each row of a block is.
  int inbox;
  int work;
  int barriers;  // Of the rings: work, queries, keys, values. Then of the inbox.
  int total;
};

// How a tile keeps the tensor cores busy during its softmaxes.
enum class Overlap : uint8_t {
  // A consumer's softmax runs under its own product with the values, and the consumers take turns at one
  // phase.
  kProductsInTurn,
  kExponentialsInTurn,
  // Only other consumers' products run under it. Scores and weights then share their registers.
  kAmongConsumers,
};

// It serves heads of up to these sizes.
struct AttentionTile {
  int depth;        // A multiple of 16.
  int value_depth;  // A multiple of 8.
  int keys;
  int stages;  // Of keys, and as many of values.
  int query_stages = 1;
  bool holds_queries = false;  // In registers.
  bool takes_mask = false;     // It has the registers for a block of one.
  int consumers = 2;
  int blocks_per_sm = 1;
  Overlap overlap = Overlap::kProductsInTurn;
  int inbox_parts = 0;  // Room for those of a cluster's splits.

  constexpr int rows() const { return consumers * kMmaRows; }
  constexpr int threads() const { return (consumers + 1) * kWarpgroupSize; }
  constexpr int key_slabs() const { return ceil_div(depth, kSlabColumns); }
  constexpr int value_slabs() const { return ceil_div(value_depth, kSlabColumns); }
  constexpr int query_bytes() const { return key_slabs() * rows() * kStageDepthBytes; }
  constexpr int key_bytes() const { return key_slabs() * keys * kStageDepthBytes; }
  constexpr int value_bytes() const { return value_slabs() * keys * kStageDepthBytes; }

  // A split leaves a part of each row, in quads of fp32. Quad 4j + c has the sums of columns 16j + 2c, the
  // next, and the two that are 8 further on, as one thread holds them. The last has the SoftmaxTotal.
  constexpr int part_quads() const { return ceil_div(value_depth, 16) * 4 + 1; }
  constexpr int part_bytes() const { return part_quads() * 16; }

  constexpr AttentionLayout layout() const {
    constexpr int kWordBytes = 8;  // Of an address, or a barrier.
    AttentionLayout offsets{.keys = query_stages * query_bytes()};
    offsets.values = offsets.keys + stages * key_bytes();
    offsets.row_tables = offsets.values + stages * value_bytes();
    offsets.inbox = offsets.row_tables + 2 * keys * kWordBytes;
    offsets.work = offsets.inbox + inbox_parts * part_bytes();
    offsets.barriers = offsets.work + kAttentionWorkStages * static_cast<int>(sizeof(AttentionWork));
    offsets.total =
        offsets.barriers + (2 * (kAttentionWorkStages + query_stages + 2 * stages) + 1) * kWordBytes;
    return offsets;
  }
};

// By head size. A block of 80 keys holds a text prompt's 77. Small heads wait on their softmax, which more
// consumers hide, and a tile with one consumer is for decoding.
inline constexpr std::array kAttentionTiles = {
    AttentionTile{
        .depth = 48, .value_depth = 40, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{.depth = 48,
                  .value_depth = 40,
                  .keys = 128,
                  .stages = 4,
                  .query_stages = 2,
                  .holds_queries = true,
                  .overlap = Overlap::kExponentialsInTurn},
    AttentionTile{.depth = 48, .value_depth = 40, .keys = 80, .stages = 4, .query_stages = 2, .consumers = 4},
    AttentionTile{.depth = 48,
                  .value_depth = 40,
                  .keys = 128,
                  .stages = 4,
                  .query_stages = 2,
                  .consumers = 4,
                  .overlap = Overlap::kAmongConsumers},
    AttentionTile{
        .depth = 64, .value_depth = 64, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{.depth = 64,
                  .value_depth = 64,
                  .keys = 128,
                  .stages = 5,
                  .query_stages = 2,
                  .holds_queries = true,
                  .overlap = Overlap::kExponentialsInTurn},
    AttentionTile{
        .depth = 64, .value_depth = 64, .keys = 128, .stages = 4, .query_stages = 2, .consumers = 3},
    AttentionTile{.depth = 64,
                  .value_depth = 64,
                  .keys = 128,
                  .stages = 2,
                  .holds_queries = true,
                  .consumers = 1,
                  .blocks_per_sm = 2,
                  .inbox_parts = 32},
    AttentionTile{
        .depth = 80, .value_depth = 80, .keys = 80, .stages = 3, .query_stages = 3, .takes_mask = true},
    AttentionTile{.depth = 80, .value_depth = 80, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.depth = 96, .value_depth = 96, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{
        .depth = 128, .value_depth = 128, .keys = 96, .stages = 3, .query_stages = 2, .takes_mask = true},
    AttentionTile{.depth = 128, .value_depth = 128, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.depth = 128,
                  .value_depth = 128,
                  .keys = 64,
                  .stages = 2,
                  .holds_queries = true,
                  .consumers = 1,
                  .blocks_per_sm = 2,
                  .inbox_parts = 32},
    AttentionTile{.depth = 160, .value_depth = 160, .keys = 96, .stages = 2, .takes_mask = true},
    AttentionTile{.depth = 192, .value_depth = 128, .keys = 128, .stages = 2},
    AttentionTile{.depth = 192, .value_depth = 192, .keys = 96, .stages = 2},
    AttentionTile{.depth = 256, .value_depth = 256, .keys = 64, .stages = 2, .takes_mask = true},
    AttentionTile{.depth = 256, .value_depth = 256, .keys = 80, .stages = 2},
};

inline constexpr int kAttentionTileCount = static_cast<int>(kAttentionTiles.size());

}  // namespace ridgeline
