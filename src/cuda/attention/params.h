// The launch parameters of attention's kernels.
#pragma once

#include <cuda.h>

#include "plan/attention/tiles.h"

namespace ridgeline::gpu {

// What tiles leave for the merge: for each row of the result, and then for each split, a row of sums and its
// total.
struct PartialResults {
  float* sums = nullptr;
  SoftmaxTotal* totals = nullptr;
  int splits = 1;
  int pitch = 0;

  RL_HOST_DEVICE int64_t first_of(const AttentionProblem& problem, BatchIndex batch, int query) const {
    return ((batch.outer * problem.heads + batch.inner) * problem.queries + query) * splits;
  }
};

struct AttentionParams {
  CUtensorMap query_map;
  CUtensorMap key_maps[2];  // K, then V, unless they are paged.
  AttentionScheduler scheduler;
  int consumers;  // One, if no tile has rows for the second.
  int query_box_bytes;
  // The scores are scaled, capped and masked before the softmax. Otherwise they stay bare products, and the
  // scale goes into the exponent.
  bool adjusts_scores;
  bool mask_has_pairs;  // Each even key's entry and the next can be read as one.
  float score_unit;
  float exponent_unit;  // The same times log2(e).
  AttentionProblem problem;
  PartialResults partial;
};

// One generated source file for each of kAttentionTiles instantiates this.
template <int kTile>
const void* attention_kernel(Dtype dtype);

}  // namespace ridgeline::gpu
