// The fused MLP on Hopper: its sizes, and whether it beats two GEMMs.
#pragma once

#include <array>
#include <vector>

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "problem/mlp/problem.h"

namespace ridgeline {

// Each compiled kernel takes at most this many inputs and outputs.
inline constexpr std::array kMlpWidths = {64, 128, 256};
inline constexpr int kMlpConsumers = 2;
inline constexpr int kMlpRows = kMlpConsumers * kMmaRows;
// The side of a TMA box and of a swizzle atom, and the number of hidden values in a step.
inline constexpr int kMlpAtom = kStageKBytes / 2;
inline constexpr int kMlpAtomBytes = kMlpAtom * kStageKBytes;
inline constexpr int kMlpStoreSlots = 2;  // Each warp has this many buffers for its TMA stores.

// Byte offsets into a block's shared memory, which starts with each consumer's rows of x.
struct MlpLayout {
  static constexpr int kBarrierBytes = 256;
  static constexpr int kMostStages = 8;

  int stage_bytes;  // The size of one consumer's rows of x, and of one step's part of a weight.
  int store_slots;
  int weights;
  int stages;
  int barriers;
  int total;

  RL_HOST_DEVICE explicit constexpr MlpLayout(int width)
      : stage_bytes(width * kStageKBytes),
        store_slots(kMlpConsumers * stage_bytes),
        weights(store_slots + kMlpConsumers * kMlpStoreSlots * kMlpAtomBytes),
        stages(smaller((kHopperSharedBytes - kBarrierBytes - weights) / stage_bytes, int{kMostStages})),
        barriers(weights + stages * stage_bytes),
        total(barriers + kBarrierBytes) {}
};

struct GpuMlpPlan {
  int width = 0;
  int cluster_size = 1;  // The blocks of a cluster multicast the weights to each other.
  int clusters = 0;
};

bool gpu_fuses(const MlpProblem& problem, const Gpu& gpu, const Options& options);
GpuMlpPlan plan_gpu_mlp(const MlpProblem& problem, const Gpu& gpu, const Options& options);
std::vector<KernelEstimate> gpu_mlp_kernels(const MlpProblem& problem, const Gpu& gpu,
                                            const Options& options);

}  // namespace ridgeline
