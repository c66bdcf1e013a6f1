// Launches the portable attention kernel, which uses no tensor maps.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline::gpu {

void launch_portable_attention(const Queue& queue, const AttentionParams& params,
                               const GpuAttentionPlan& plan);

// kernel.cuh defines this, and one generated source file for each of kPortableAttentionTiles instantiates it.
template <int kTile>
const void* portable_attention_kernel(Dtype dtype);

}  // namespace ridgeline::gpu
