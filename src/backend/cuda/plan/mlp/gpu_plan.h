// The fused MLP on Hopper: its sizes, and whether it beats two products.
#pragma once

#include <array>
#include <vector>

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "problem/mlp/problem.h"

namespace ridgeline {

inline constexpr std::array kMlpWidths = {64, 128, 256};  // The most inputs and outputs of each kernel.
inline constexpr int kMlpConsumers = 2;
inline constexpr int kMlpRows = kMlpConsumers * kMmaRows;
inline constexpr int kMlpAtom = kStageKBytes / 2;  // The side of a box, and the hidden values of a step.
inline constexpr int kMlpAtomBytes = kMlpAtom * kStageKBytes;
inline constexpr int kMlpStoreSlots = 2;  // Of each warp.

// Byte offsets into a block's shared memory, which starts with each consumer's rows of x.
struct MlpLayout {
  static constexpr int kBarrierBytes = 256;
  static constexpr int kMostStages = 8;

  int stage_bytes;  // Of those rows, or of a step's part of one weight.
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
  int cluster_size = 1;  // Its blocks share the weights' loads.
  int clusters = 0;
};

bool gpu_fuses_mlp(const MlpProblem& problem, const Gpu& gpu, const Options& options);
GpuMlpPlan plan_gpu_mlp(const MlpProblem& problem, const Gpu& gpu, const Options& options);
std::vector<KernelEstimate> gpu_mlp_kernels(const MlpProblem& problem, const Gpu& gpu,
                                            const Options& options);

}  // namespace ridgeline
