// Attention in plain CUDA: any strides, true fp32, heads of any size, and any GPU from sm_80.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/attention/problem.h"

namespace ridgeline::gpu {

void launch_attention_fallback(const Queue& queue, const AttentionProblem& problem, int sm_limit);

// If the word `needs_repair` is set, recomputes each row of the result that holds a NaN. Tensor cores
// multiply a V row even where its key is masked out, and this kernel does not.
void launch_attention_repair(const Queue& queue, const AttentionProblem& problem, const int* needs_repair,
                             int sm_limit);

}  // namespace ridgeline::gpu
