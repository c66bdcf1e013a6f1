// What the layouts of a group norm share: its parameters, its shared memory, and how moments are merged.
#pragma once

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/sync/barrier.cuh"
#include "core/arithmetic.h"
#include "core/moments.h"

namespace ridgeline::gpu {

using Part = Moments<float>;

struct GroupParams {
  GroupNormProblem problem;
  GpuGroupNormPlan plan;
  FastDivisor channels;  // The channels in one group, for the channels-last layouts.
  FastDivisor vectors;   // The vectors in one pixel of a strip.
  FastDivisor lanes;     // The pixels that a block takes at once.
  int team;              // The number of threads that merge each group of a strip.
  int64_t strips;        // The number of strips in an image.
  int64_t blocks;
  Part* parts;  // Null unless slices exchange their moments through the workspace.
  bool measures_only;
  bool packed_factors;  // Whether the weight and bias are aligned vectors of x's type.
};

struct Slice {
  int64_t image;
  int64_t first_group;
  int index;
  int64_t first_pixel;
  int64_t pixels;
};

struct alignas(8) Statistics {
  float mean;
  float factor;
};

struct GroupShared {
  // The DSMEM reduction buffer, which receives a Part from each slice.
  float4 reduction_buffer[kMostStripGroups][kMaxClusterSize];
  Statistics by_group[kMostStripGroups];
  Team::Scratch scratch;
  Barrier reduction_buffer_barrier;
  // Each thread's moments, for each of its channels or for all of them together.
  Part parts[kGroupNormThreads * kVectorValues];

  RL_DEVICE static GroupShared& get() {
    return *reinterpret_cast<GroupShared*>(ptx::dynamic_shared_memory());
  }
};

// Merges the moments of `parts` parts, which hold `total` values in all. The first part must not be empty.
template <class PartAt>
RL_DEVICE Part merged(const Team& team, int parts, float total, PartAt&& part_at) {
  const float pivot = parts > 0 ? part_at(0).mean : 0;
  const float inverse = ptx::FastMath::reciprocal(total);
  float shift = 0;
#pragma unroll 4
  for (int i = team.member(); i < parts; i += team.size()) {
    const Part part = part_at(i);
    shift = fmaf(part.count * inverse, part.mean - pivot, shift);
  }
  const float mean = pivot + team.sum(shift);
  float squares = 0;
#pragma unroll 4
  for (int i = team.member(); i < parts; i += team.size()) {
    const Part part = part_at(i);
    const float distance = part.mean - mean;
    squares += fmaf(part.count * distance, distance, part.squares);
  }
  return {total, mean, team.sum(squares)};
}

}  // namespace ridgeline::gpu
