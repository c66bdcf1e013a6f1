// Chooses how a GPU's threads share the scale blocks of a matrix that is being quantised.
#pragma once

#include "backend/cuda/plan/gpu.h"
#include "backend/options.h"
#include "problem/quantize/problem.h"

namespace ridgeline {

inline constexpr int kQuantizeThreads = 256;
inline constexpr int kQuantizeVectorLength = 16;  // Values that a thread takes at a time.

struct GpuQuantizePlan {
  int sm_limit = 0;
  // If not 0, this many lanes of a warp hold a whole scale block in their registers.
  int lanes_per_block = 0;
  int row_team = 0;  // If that is 0 and this is not, so many threads hold a scale block that is a whole row.
  // Otherwise each of this many thread blocks reads a slice of the scale block twice. They agree on its
  // largest magnitude through the workspace, between two launches.
  int slices = 1;
  size_t workspace_bytes = 0;
};

GpuQuantizePlan plan_gpu_quantize(const QuantizeProblem& problem, const Gpu& gpu, const Options& options);

}  // namespace ridgeline
