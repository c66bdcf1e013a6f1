// The launch parameters of attention's kernels.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "backend/cuda/plan/attention/tiles.h"

namespace ridgeline::gpu {

// What tiles leave in the workspace: for each row of the result, each split's part.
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

// TMA is several times slower on a box that it must fill up with zeros, so a row's last columns have a
// narrower one.
struct AtomMaps {
  CUtensorMap whole;
  CUtensorMap rest;
};

struct AttentionParams {
  AtomMaps maps[kAttentionInputs];
  int copied_columns[kAttentionInputs];  // Rounded up to 16 bytes.
  AttentionScheduler scheduler;
  int consumers;  // Those that any tile has rows for.
  int query_box_rows;
  int key_box_rows;  // A block's, or a power of two that divides both that and a page. 0 if there are no
                     // maps.
  // The scores are scaled, capped and masked before the softmax. Otherwise they stay bare products, and the
  // scale goes into the exponent.
  bool adjusts_scores;
  bool mask_has_pairs;  // Each even key's entry and the next can be read as one.
  float score_unit;
  float exponent_unit;  // The same times log2(e).
  AttentionProblem problem;
  bool merges_in_cluster;
  bool streams_keys;  // They cannot stay in L2, so they should not push anything else out.
  PartialResults partial;
};

// One generated source file for each of kAttentionTiles instantiates this.
template <int kTile>
const void* attention_kernel(Dtype dtype);

// The same for kPortableAttentionTiles, which use no tensor maps.
template <int kTile>
const void* portable_attention_kernel(Dtype dtype);

}  // namespace ridgeline::gpu
