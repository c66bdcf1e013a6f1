// The plan of the kernel that rotates a new token, caches it and attends, in one launch.
#pragma once

#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "problem/attention/decode_problem.h"

namespace ridgeline {

inline constexpr int kDecodeKeys = 16;  // A warp takes so many keys at a time.
inline constexpr int kDecodeHeads = 8;  // A block takes at most so many heads of q, which share their keys.
inline constexpr int kLargestDecodeHead = 256;

struct DecodePlan {
  int head_tiles = 0;   // For each head of k.
  int split_shift = 0;  // 2^split_shift blocks share a tile's keys, and form a cluster.
  int64_t blocks = 0;
};

DecodePlan plan_gpu_decode(const DecodeProblem& problem, const Gpu& gpu, const Options& options);
bool gpu_fuses(const DecodeProblem& problem, const Gpu& gpu, const Options& options);

}  // namespace ridgeline
