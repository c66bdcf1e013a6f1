// The compiled attention tiles for GPUs other than Hopper. A block has four warps, each of which takes
// `consumers` bands of sixteen rows. Q, K and V have one stage each in shared memory.
#pragma once

#include "backend/cuda/plan/attention/tiles.h"

namespace ridgeline {

inline constexpr int kPortableAttentionThreads = 128;

// A row takes an odd number of 16-byte units, so that ldmatrix reads eight rows without bank conflicts.
RL_HOST_DEVICE constexpr int padded_row_bytes(int columns) { return 2 * round_up(columns, 16) + 16; }

constexpr int portable_shared_bytes(const AttentionTile& tile) {
  return (tile.rows() + tile.keys) * padded_row_bytes(tile.head_dim) +
         tile.keys * padded_row_bytes(tile.head_dim_v);
}

// Two bands halve the reads of K and V from shared memory. One band leaves registers for a mask.
constexpr AttentionTile portable_tile(int head_dim, int head_dim_v, int bands, int blocks_per_sm,
                                      int keys = 64) {
  return {.head_dim = head_dim,
          .head_dim_v = head_dim_v,
          .keys = keys,
          .stages = 1,
          .takes_mask = bands == 1,
          .consumers = bands,
          .blocks_per_sm = blocks_per_sm};
}

// The rows are sorted by head_dim.
inline constexpr std::array kPortableAttentionTiles = {
    portable_tile(48, 40, 2, 2, 128),  //
    portable_tile(64, 64, 1, 4),       //
    portable_tile(64, 64, 2, 2, 128),  //
    portable_tile(80, 80, 2, 2),       //
    portable_tile(80, 80, 1, 3),       //
    portable_tile(96, 96, 2, 2),       //
    portable_tile(128, 128, 1, 3),     //
    portable_tile(128, 128, 2, 2),     //
    portable_tile(160, 160, 1, 2),     //
    portable_tile(192, 192, 1, 2),     //
    portable_tile(256, 256, 1, 2),     //
};

inline constexpr int kPortableAttentionTileCount = static_cast<int>(kPortableAttentionTiles.size());

// A warp of these tiles multiplies one block of keys by at most this many of V's columns.
inline constexpr int kFp8CacheColumns = 128;

constexpr AttentionTile fp8_cache_tile(int head_dim, int blocks_per_sm) {
  return {.kind = AttentionKind::kFp8Cache,
          .head_dim = head_dim,
          .head_dim_v = head_dim,
          .keys = 16,
          .stages = 0,
          .consumers = 1,
          .blocks_per_sm = blocks_per_sm};
}

// Every GPU runs these, Hopper too.
inline constexpr std::array kFp8CacheTiles = {fp8_cache_tile(64, 4), fp8_cache_tile(128, 3),
                                              fp8_cache_tile(256, 2)};

// The number of a block's warps that take its blocks of keys round robin. The others take more of V's
// columns.
constexpr int fp8_cache_ways(const AttentionTile& tile) {
  return kPortableAttentionThreads / kWarpSize / ceil_div(tile.head_dim_v, kFp8CacheColumns);
}

}  // namespace ridgeline
