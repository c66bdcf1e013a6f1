// Copies a GEMM's weight scales and zero points into the layout that its tile reads.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/mixed_route.h"

namespace ridgeline::gpu {

// Returns the problem with the copies, which start at `workspace`, in place of the originals.
GemmProblem launch_stage_scales(const Queue& queue, const GemmProblem& problem, const StagedScales& staged,
                                std::byte* workspace, int sm_limit);

}  // namespace ridgeline::gpu
