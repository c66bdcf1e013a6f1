// The launch parameters of attention's kernels.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "backend/cuda/plan/attention/tiles.h"

namespace ridgeline::gpu {

// The split-KV partial results in the workspace: one part for each split of each row that is split.
struct PartialResults {
  float4* parts = nullptr;
  int splits = 1;
  int part_quads = 0;

  // `row` is numbered by the scheduler.
  RL_HOST_DEVICE float4* of(int row) const { return parts + int64_t{row} * splits * part_quads; }
};

enum AttentionInput : uint8_t { kQueryInput, kKeyInput, kValueInput, kAttentionInputs };

// The tensor maps for a whole swizzle atom and for a row's remaining columns. The remainder has a narrower
// box because TMA is several times slower on a box that it must fill with zeros.
struct AtomMaps {
  CUtensorMap whole;
  CUtensorMap rest;
};

// A scale can be folded into the exponent only if it is positive, since only then does the largest raw QK
// value give the row max. Its reciprocal must be finite too.
inline constexpr float kLeastFoldedScale = 1e-36F;

// The factors by which the scores of a thread's two rows must still be multiplied.
struct ScoreScale {
  float rows[2];
  float units[2];  // The same, times log2(e).

  RL_HOST_DEVICE static ScoreScale of(float first, float second) {
    return {{first, second}, {first * kLog2E, second * kLog2E}};
  }
};

// The special forms in which some of Hopper's tiles are also compiled.
enum class AttentionVariant : uint8_t {
  kGeneral,
  // For a tile that takes a mask: without the code for masks and soft caps. A short call runs each
  // instruction only once or twice, so every jump over unused code misses the instruction cache.
  kPlain,
  kValuesInKeys,  // For a wide tile: V is a view of K's first columns, and is read from K's stages.
};

struct AttentionParams {
  AtomMaps maps[kAttentionInputs];
  int copied_columns[kAttentionInputs];  // Each input's head_dim, rounded up to 16 bytes.
  AttentionScheduler scheduler;
  int consumers;  // The number of consumer warpgroups that have rows in any tile.
  int query_box_rows;
  // The rows in a TMA box of K or V: a whole KV block, or a power of two that divides both the block and a
  // page. It is 0 if K and V have no tensor maps.
  int key_box_rows;
  // Whether every block's scores are scaled and capped before the softmax. Otherwise they stay raw QK values
  // wherever no mask is added, and the scale is folded into the exponent.
  bool adjusts_scores;
  ScoreScale folded_scale;  // The problem's, or 1 if the scores are adjusted.
  bool mask_has_pairs;      // Whether one load can read the mask entries of an even key and the next.
  MaskRows mask_rows;       // Only Hopper's tiles have them.
  int* needs_repair;        // With a mask, a tile sets this word if it meets an infinity or a NaN.
  AttentionProblem problem;
  bool merges_in_cluster;
  bool streams_keys;  // Whether the KV cache is too large for L2, so that its loads should be evict-first.
  PartialResults partial;
};

}  // namespace ridgeline::gpu
