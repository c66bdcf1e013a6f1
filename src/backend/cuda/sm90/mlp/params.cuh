// What the roles of the fused MLP share: its parameters, its pipelines and the order of its tiles.
#pragma once

#include <cuda.h>

#include "backend/cuda/plan/mlp/gpu_plan.h"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

struct MlpParams {
  CUtensorMap x_map;
  CUtensorMap w1_map;
  CUtensorMap w2_map;
  CUtensorMap out_map;
  // The biases and the residual are read as pairs of 16-bit values, and are null if absent.
  const uint32_t* b1;
  const uint32_t* b2;
  const uint32_t* residual;
  int64_t residual_row_pairs;
  Activation activation;
  int rows;
  int hidden;
  int outputs;
  int steps;  // The number of steps through the hidden layer.
};

// Calls visit(first row) for each of this block's tiles. The grid is (cluster size, clusters), and a
// cluster's last tile may lie past the end.
template <class Visit>
RL_DEVICE void for_each_tile(const MlpParams& params, Visit&& visit) {
  const auto cluster_rows = static_cast<int>(gridDim.x) * kMlpRows;
#pragma unroll 1
  for (auto row = static_cast<int>(blockIdx.y) * cluster_rows; row < params.rows;
       row += static_cast<int>(gridDim.y) * cluster_rows)
    visit(row + static_cast<int>(blockIdx.x) * kMlpRows);
}

template <int kWidth>
struct MlpPipelines {
  // The pipeline of x has one stage for each consumer.
  RL_DEVICE static Pipeline inputs() {
    return {ptx::dynamic_shared_memory(), MlpLayout(kWidth).stage_bytes, barriers(),
            FastDivisor(kMlpConsumers)};
  }
  // The stages hold, in order: w1 for the first step; then w1 for each later step and w2 for the step before
  // it; and finally w2 for the last step.
  RL_DEVICE static Pipeline weights() {
    constexpr MlpLayout kLayout(kWidth);
    constexpr FastDivisor kStages(kLayout.stages);
    return {ptx::dynamic_shared_memory() + kLayout.weights, kLayout.stage_bytes,
            barriers() + 2 * kMlpConsumers, kStages};
  }

 private:
  RL_DEVICE static Barrier* barriers() {
    return reinterpret_cast<Barrier*>(ptx::dynamic_shared_memory() + MlpLayout(kWidth).barriers);
  }
};

}  // namespace ridgeline::gpu
