// Attention over a paged cache in FP8, on any GPU from sm_80.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline::gpu {

void launch_fp8_cache_attention(const Queue& queue, const AttentionParams& params,
                                const GpuAttentionPlan& plan);

}  // namespace ridgeline::gpu
