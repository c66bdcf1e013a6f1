// A segment of a row of logits, as one warp holds it, and its summary.
#pragma once

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/plan/gemm/tile.h"
#include "problem/sample/problem.h"

namespace ridgeline::gpu {

struct alignas(8) SegmentSummary {
  float most;
  float weight;  // The sum of its logits' weights, relative to `most`.
};

struct SampleParams {
  SampleProblem problem;
  SegmentSummary* summaries;
};

RL_DEVICE float sum_over_lanes(float value) {
  float values[] = {value};
  Team::add_among_lanes(values, kWarpSize);
  return values[0];
}

// A lane's logits. NaNs, and places past the row's end, are -inf.
struct SegmentLogits {
  static constexpr int kCount = kSegmentLogits / kWarpSize;

  int first;
  float values[kCount];

  RL_DEVICE SegmentLogits(const SampleProblem& problem, int64_t row, int segment)
      : first(segment * kSegmentLogits + ptx::lane_index() * kCount) {
    const int length = min(problem.vocabulary - first, kCount);
    load_vector(problem.logits, {{}, row, first, length}, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = i < length ? nan_as_lowest(values[i]) : -INFINITY;
  }

  // Returns the sum of weight_of(logit) over the segment, in every lane.
  template <class Weight>
  RL_DEVICE float sum(Weight&& weight_of) const {
    float own = 0;
#pragma unroll
    for (const float logit : values) own += weight_of(logit);
    return sum_over_lanes(own);
  }
};

}  // namespace ridgeline::gpu
