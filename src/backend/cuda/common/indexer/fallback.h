// The indexer's logits in plain CUDA: any dtypes, sizes and strides, and any GPU from sm_80.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/indexer/problem.h"

namespace ridgeline::gpu {

void launch_indexer_fallback(const Queue& queue, const IndexerProblem& problem, int sm_limit);

}  // namespace ridgeline::gpu
