// The compiled tiles of attention on Hopper. This table drives compilation, selection and the tests.
#pragma once

#include <array>

#include "plan/attention/scheduler.h"
#include "plan/gemm/tile.h"
#include "plan/gpu.h"

namespace ridgeline {

inline constexpr int kAttentionConsumers = 2;
inline constexpr int kAttentionRows = kAttentionConsumers * kMmaRows;
inline constexpr int kAttentionThreads = (kAttentionConsumers + 1) * kWarpgroupSize;
inline constexpr int kSlabColumns = kStageDepthBytes / 2;  // Operands lie in slabs that the swizzle spans.
inline constexpr int kAttentionWorkStages = 4;

// Byte offsets into a block's shared memory, which starts with the ring of queries.
struct AttentionLayout {
  int keys;
  int values;
  int row_tables;  // For the loaders of keys and of values: where each row of a block is.
  int work;
  int barriers;  // Of the rings: work, queries, keys, values.
  int total;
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

  constexpr int key_slabs() const { return ceil_div(depth, kSlabColumns); }
  constexpr int value_slabs() const { return ceil_div(value_depth, kSlabColumns); }
  constexpr int query_bytes() const { return key_slabs() * kAttentionRows * kStageDepthBytes; }
  constexpr int key_bytes() const { return key_slabs() * keys * kStageDepthBytes; }
  constexpr int value_bytes() const { return value_slabs() * keys * kStageDepthBytes; }

  constexpr AttentionLayout layout() const {
    constexpr int kWordBytes = 8;  // Of an address, or a barrier.
    AttentionLayout offsets{.keys = query_stages * query_bytes()};
    offsets.values = offsets.keys + stages * key_bytes();
    offsets.row_tables = offsets.values + stages * value_bytes();
    offsets.work = offsets.row_tables + 2 * keys * kWordBytes;
    offsets.barriers = offsets.work + kAttentionWorkStages * static_cast<int>(sizeof(AttentionWork));
    offsets.total = offsets.barriers + 2 * (kAttentionWorkStages + query_stages + 2 * stages) * kWordBytes;
    return offsets;
  }
};

inline constexpr std::array kAttentionTiles = {
    AttentionTile{
        .depth = 48, .value_depth = 40, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{
        .depth = 48, .value_depth = 40, .keys = 128, .stages = 4, .query_stages = 2, .holds_queries = true},
    AttentionTile{
        .depth = 48, .value_depth = 40, .keys = 192, .stages = 3, .query_stages = 2, .holds_queries = true},
    AttentionTile{
        .depth = 64, .value_depth = 64, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{
        .depth = 64, .value_depth = 64, .keys = 128, .stages = 5, .query_stages = 2, .holds_queries = true},
    AttentionTile{
        .depth = 64, .value_depth = 64, .keys = 192, .stages = 3, .query_stages = 2, .holds_queries = true},
    AttentionTile{
        .depth = 80, .value_depth = 80, .keys = 80, .stages = 3, .query_stages = 3, .takes_mask = true},
    AttentionTile{.depth = 80, .value_depth = 80, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.depth = 96, .value_depth = 96, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{
        .depth = 128, .value_depth = 128, .keys = 96, .stages = 3, .query_stages = 2, .takes_mask = true},
    AttentionTile{.depth = 128, .value_depth = 128, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{
        .depth = 128, .value_depth = 128, .keys = 144, .stages = 2, .query_stages = 2, .holds_queries = true},
    AttentionTile{.depth = 128, .value_depth = 128, .keys = 64, .stages = 6, .holds_queries = true},
    AttentionTile{.depth = 128, .value_depth = 128, .keys = 160, .stages = 2, .query_stages = 2},
    AttentionTile{.depth = 128, .value_depth = 128, .keys = 176, .stages = 2},
    AttentionTile{.depth = 160, .value_depth = 160, .keys = 96, .stages = 2, .takes_mask = true},
    AttentionTile{.depth = 192, .value_depth = 128, .keys = 128, .stages = 2},
    AttentionTile{.depth = 192, .value_depth = 192, .keys = 96, .stages = 2},
    AttentionTile{.depth = 256, .value_depth = 256, .keys = 64, .stages = 2, .takes_mask = true},
    AttentionTile{.depth = 256, .value_depth = 256, .keys = 80, .stages = 2},
};

inline constexpr int kAttentionTileCount = static_cast<int>(kAttentionTiles.size());

}  // namespace ridgeline
