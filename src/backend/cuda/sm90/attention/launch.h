// Launches the Hopper attention kernel.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline::gpu {

// Adds the tensor maps and their box sizes to `params` before the launch.
void launch_hopper_attention(const Queue& queue, AttentionParams& params, const GpuAttentionPlan& plan);

// kernel.cuh defines this, and one generated source file for each of kAttentionTiles instantiates it. A tile
// that lacks the variant gives its general kernel.
template <int kTile>
const void* attention_kernel(Dtype dtype, AttentionVariant variant);

}  // namespace ridgeline::gpu
