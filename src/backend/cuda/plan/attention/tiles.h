// The compiled tiles of attention on Hopper. This table drives compilation, selection and the tests.
#pragma once

#include <array>

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "problem/attention/scheduler.h"

namespace ridgeline {

inline constexpr int kFewestKeysInBox = 8;             // Smaller pages are gathered without TMA.
inline constexpr int kAtomColumns = kStageKBytes / 2;  // Operands lie in slabs that the swizzle spans.
inline constexpr int kUnitColumns = 8;                 // It moves units of 16 bytes.
inline constexpr int kAttentionWorkStages = 4;

// Byte offsets into a block's shared memory, which starts with the ring of queries.
struct AttentionLayout {
  int keys;
  int values;
  int row_tables;  // For the loaders of keys and of values: where each row of a block is.
  int reduction_buffer;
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
  int head_dim;    // A multiple of 16.
  int head_dim_v;  // A multiple of 8.
  int keys;
  int stages;  // Of keys, and as many of values.
  int query_stages = 1;
  bool holds_queries = false;  // In registers.
  bool takes_mask = false;     // It has the registers for a block of one.
  int consumers = 2;
  int blocks_per_sm = 1;
  Overlap overlap = Overlap::kProductsInTurn;
  int reduction_buffer_parts = 0;  // Room for those of a cluster's splits.

  constexpr int rows() const { return consumers * kMmaRows; }
  constexpr int threads() const { return (consumers + 1) * kWarpgroupSize; }
  constexpr int key_atoms() const { return ceil_div(head_dim, kAtomColumns); }
  constexpr int value_atoms() const { return ceil_div(head_dim_v, kAtomColumns); }
  constexpr int query_bytes() const { return key_atoms() * rows() * kStageKBytes; }
  constexpr int key_bytes() const { return key_atoms() * keys * kStageKBytes; }
  constexpr int value_bytes() const { return value_atoms() * keys * kStageKBytes; }

  // A split leaves a part of each row, in quads of fp32. Quad 4j + c has the sums of columns 16j + 2c, the
  // next, and the two that are 8 further on, as one thread holds them. The last has the SoftmaxTotal.
  constexpr int part_quads() const { return ceil_div(head_dim_v, 16) * 4 + 1; }
  constexpr int part_bytes() const { return part_quads() * 16; }

  constexpr AttentionLayout layout() const {
    constexpr int kWordBytes = 8;  // Of an address, or a barrier.
    AttentionLayout offsets{.keys = query_stages * query_bytes()};
    offsets.values = offsets.keys + stages * key_bytes();
    offsets.row_tables = offsets.values + stages * value_bytes();
    offsets.reduction_buffer = offsets.row_tables + 2 * keys * kWordBytes;
    offsets.work = offsets.reduction_buffer + reduction_buffer_parts * part_bytes();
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
        .head_dim = 48, .head_dim_v = 40, .keys = 80, .stages = 4, .query_stages = 4, .takes_mask = true},
    AttentionTile{.head_dim = 48,
                  .head_dim_v = 40,
                  .keys = 128,
                  .stages = 4,
                  .query_stages = 2,
                  .holds_queries = true,
                  .overlap = Overlap::kExponentialsInTurn},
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
                  .overlap = Overlap::kExponentialsInTurn},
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
    AttentionTile{
        .head_dim = 128, .head_dim_v = 128, .keys = 96, .stages = 3, .query_stages = 2, .takes_mask = true},
    AttentionTile{.head_dim = 128, .head_dim_v = 128, .keys = 128, .stages = 3, .holds_queries = true},
    AttentionTile{.head_dim = 128,
                  .head_dim_v = 128,
                  .keys = 64,
                  .stages = 2,
                  .holds_queries = true,
                  .consumers = 1,
                  .blocks_per_sm = 2,
                  .reduction_buffer_parts = 32},
    AttentionTile{.head_dim = 160, .head_dim_v = 160, .keys = 96, .stages = 2, .takes_mask = true},
    AttentionTile{.head_dim = 192, .head_dim_v = 128, .keys = 128, .stages = 2},
    AttentionTile{.head_dim = 192, .head_dim_v = 192, .keys = 96, .stages = 2},
    AttentionTile{.head_dim = 256, .head_dim_v = 256, .keys = 64, .stages = 2, .takes_mask = true},
    AttentionTile{.head_dim = 256, .head_dim_v = 256, .keys = 80, .stages = 2},
};

inline constexpr int kAttentionTileCount = static_cast<int>(kAttentionTiles.size());

}  // namespace ridgeline
