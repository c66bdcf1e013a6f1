// The launch parameters of attention's kernels.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "backend/cuda/plan/attention/tiles.h"

namespace ridgeline::gpu {

// The split-KV partial results in the workspace: one part for each split of each row of the result.
struct PartialResults {
  float4* parts = nullptr;
  int splits = 1;
  int part_quads = 0;

  RL_HOST_DEVICE float4* of(const AttentionProblem& problem, BatchIndex batch, int query) const {
    return parts +
           ((batch.outer * problem.heads + batch.inner) * problem.queries + query) * splits * part_quads;
  }
};

enum AttentionInput : uint8_t { kQueryInput, kKeyInput, kValueInput, kAttentionInputs };

// The tensor maps for a whole swizzle atom and for a row's remaining columns. The remainder has a narrower
// box because TMA is several times slower on a box that it must fill with zeros.
struct AtomMaps {
  CUtensorMap whole;
  CUtensorMap rest;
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
  // Whether the scores are scaled, capped and masked before the softmax. Otherwise they stay raw QK values,
  // and the scale is folded into the exponent.
  bool adjusts_scores;
  bool mask_has_pairs;  // Whether one load can read the mask entries of an even key and the next.
  // The factor that the softmax must still apply to the scores.
  float score_unit;
  float exponent_unit;  // `score_unit` times log2(e).
  AttentionProblem problem;
  bool merges_in_cluster;
  bool streams_keys;  // Whether the KV cache is too large for L2, so that its loads should be evict-first.
  PartialResults partial;
};

}  // namespace ridgeline::gpu
