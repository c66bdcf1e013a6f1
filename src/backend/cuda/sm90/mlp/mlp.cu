// The fused MLP: two linear layers in one persistent kernel, whose hidden layer never leaves the registers.
// It has two consumer warpgroups, and one producer thread each for x and the weights.
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/plan/mlp/gpu_plan.h"
#include "backend/cuda/sm90/mlp/consumer.cuh"
#include "backend/cuda/sm90/pipeline/two_loaders.cuh"
#include "backend/cuda/sm90/pipeline/warp_roles.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kConsumerWarps = kMlpConsumers * kWarpgroupSize / kWarpSize;
constexpr int kThreads = (kMlpConsumers + 1) * kWarpgroupSize;
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;

template <int kWidth>
RL_DEVICE void load_inputs(const MlpParams& params) {
  Pipeline pipeline = MlpPipelines<kWidth>::inputs();
  for_each_tile(params, [&](int row) {
  // A stage becomes free only just before its tile begins, so prefetch x into L2 meanwhile.
#pragma unroll 1
    for (int box = 0; box < kMlpConsumers * kWidth / kMlpAtom && pipeline.has_lapped(); ++box)
      ptx::tma_prefetch(params.x_map, {box / kMlpConsumers * kMlpAtom, row + box % kMlpConsumers * kMmaRows});
#pragma unroll 1
    for (int consumer = 0; consumer < kMlpConsumers; ++consumer, pipeline.advance()) {
      pipeline.producer_acquire();
      fence_async_proxy();  // The consumers read part of x with ldmatrix.
      Barrier& full = pipeline.full(pipeline.stage());
      full.arrive_expecting(MlpLayout(kWidth).stage_bytes);
#pragma unroll 1
      for (int atom = 0; atom < kWidth / kMlpAtom; ++atom) {
        ptx::tma_load(pipeline.data() + atom * kMlpAtomBytes, params.x_map,
                      {atom * kMlpAtom, row + consumer * kMmaRows}, full.word(), ptx::L2Policy::kEvictFirst);
      }
    }
  });
}

// The blocks of a cluster load alternate boxes of each stage, and multicast them.
template <int kWidth>
RL_DEVICE void load_weights(const MlpParams& params) {
  Pipeline pipeline = MlpPipelines<kWidth>::weights();
  const auto load = [&](bool second, int step) {
    pipeline.producer_acquire();
    Barrier& full = pipeline.full(pipeline.stage());
    full.arrive_expecting(MlpLayout(kWidth).stage_bytes);
#pragma unroll 1
    for (auto box = static_cast<int>(blockIdx.x); box < kWidth / kMlpAtom;
         box += static_cast<int>(gridDim.x)) {
      const CUtensorMap& map = second ? params.w2_map : params.w1_map;
      const ptx::BoxCorner corner{(second ? step : box) * kMlpAtom, (second ? box : step) * kMlpAtom};
      if (gridDim.x > 1) {
        ptx::tma_multicast(pipeline.data() + box * kMlpAtomBytes, map, corner, full.word(),
                           ptx::L2Policy::kNone, 0b11);
      } else {
        ptx::tma_load(pipeline.data() + box * kMlpAtomBytes, map, corner, full.word());
      }
    }
    pipeline.advance();
  };
  for_each_tile(params, [&](int /*row*/) {
#pragma unroll 1
    for (int step = 0; step <= params.steps; ++step) {
      if (step < params.steps) load(false, step);
      if (step > 0) load(true, step - 1);
    }
  });
  if (gridDim.x > 1) pipeline.drain();
}

template <Dtype kDtype, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) mlp(const __grid_constant__ MlpParams params) {
  const WarpRoles<kConsumerWarps, kConsumerRegisters, kProducerRegisters> roles;
  roles.set_up([&]() __attribute__((always_inline)) {
    if (roles.producer == 0) {
      ptx::prefetch_tensor_map(params.x_map);
      ptx::prefetch_tensor_map(params.out_map);
      MlpPipelines<kWidth>::inputs().initialise(0, 1, 1, kWarpgroupSize);
    } else if (roles.producer == 1) {
      ptx::prefetch_tensor_map(params.w1_map);
      ptx::prefetch_tensor_map(params.w2_map);
      MlpPipelines<kWidth>::weights().initialise(0, 1, 1, kConsumerWarps * static_cast<int>(gridDim.x));
    }
  });
  const auto consume = [&]() __attribute__((always_inline)) {
    MlpConsumer<kDtype, kWidth>(params, roles.warp * kWarpSize / kWarpgroupSize).run();
  };
  const auto produce = [&]() __attribute__((always_inline)) {
    run_two_loaders(
        roles.producer, [&]() __attribute__((always_inline)) { load_inputs<kWidth>(params); },
        [&]() __attribute__((always_inline)) { load_weights<kWidth>(params); });
  };
  roles.run(gridDim.x > 1, consume, produce);
}

template <Dtype kDtype, size_t kIndex = 0>
const void* kernel_for(int width) {
  constexpr int kWidth = kMlpWidths[kIndex];
  if constexpr (kIndex + 1 < kMlpWidths.size()) {
    if (width != kWidth) return kernel_for<kDtype, kIndex + 1>(width);
  }
  return reinterpret_cast<const void*>(&mlp<kDtype, kWidth>);
}

void launch_mlp(const Queue& queue, const MlpProblem& problem, const GpuMlpPlan& plan) {
  const auto pairs = [](const Matrix& matrix) { return reinterpret_cast<const uint32_t*>(matrix.data); };
  MlpParams params{.b1 = pairs(problem.b1),
                   .b2 = pairs(problem.b2),
                   .residual = pairs(problem.residual),
                   .residual_row_pairs = problem.residual.row_stride / 2,
                   .activation = problem.activation,
                   .rows = static_cast<int>(problem.rows),
                   .hidden = static_cast<int>(problem.hidden),
                   .outputs = static_cast<int>(problem.outputs),
                   .steps = static_cast<int>(ceil_div(problem.hidden, kMlpAtom))};
  constexpr Extent kBox{kMlpAtom, kMlpAtom};
  encode_tensor_map(params.x_map, problem.x, {problem.rows, problem.inputs}, {1, 1}, kBox);
  encode_tensor_map(params.w1_map, problem.w1, {problem.hidden, problem.inputs}, {1, 1}, kBox);
  encode_tensor_map(params.w2_map, problem.w2, {problem.outputs, problem.hidden}, {1, 1}, kBox);
  encode_tensor_map(params.out_map, problem.out, {problem.rows, problem.outputs}, {1, 1},
                    {kWarpRows, kMlpAtom});
  launch(queue,
         problem.x.dtype == Dtype::kFloat16 ? kernel_for<Dtype::kFloat16>(plan.width)
                                            : kernel_for<Dtype::kBfloat16>(plan.width),
         {dim3(plan.cluster_size, plan.clusters), kThreads, MlpLayout(plan.width).total, plan.cluster_size},
         &params);
}

const Registration kMlpKernel(
    planned_kernel<MlpProblem, GpuMlpPlan, plan_gpu_mlp, launch_mlp>({}, gpu_mlp_kernels));

}  // namespace
}  // namespace ridgeline::gpu
