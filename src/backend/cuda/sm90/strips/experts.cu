// A mixture of 16-bit experts for a few tokens, in two launches. The second also takes the weighted sum. Lane
// l of every warp holds the expert of slot l.
#include "backend/cuda/common/moe/warp_lanes.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/strips/block.cuh"
#include "backend/cuda/sm90/strips/launch.h"

namespace ridgeline::gpu {
namespace {

struct ExpertsParams {
  CUtensorMap maps[2];  // Of the layer's weights, or of the gate and the up projection.
  StripPlan plan;
  FastDivisor top_k;
  FastDivisor row_units;  // Of one slot in the first layer, and of one token in the second.
  Matrix hidden;
  FewSlotsProblem problem;
};

RL_DEVICE int expert_of(const ExpertsParams& params, int slot) {
  const Routing& routing = params.problem.combine.routing;
  const auto [token, choice] = params.top_k.divide(slot);
  return static_cast<int>(token < routing.tokens ? routing.expert_of(token, choice) : Routing::kElsewhere);
}

// Every block routes all the tokens for itself, in the stages that it has yet to load. The first block also
// stores the choices, which must be visible before it lets the second launch begin.
RL_DEVICE int route_own_slot(const ExpertsParams& params) {
  const RouteProblem& problem = params.problem.route;
  std::byte* const stages = ptx::dynamic_shared_memory();
  auto* const experts = reinterpret_cast<int32_t*>(stages + kStripWarps * kStripChunkBytes);
  const Router<WarpLanes> router(problem,
                                 reinterpret_cast<uint32_t*>(stages + ptx::warp_index() * kStripChunkBytes));
#pragma unroll 1
  for (int token = ptx::warp_index(); token < problem.tokens; token += kStripWarps) {
    router.route(token, [&](int choice, int32_t expert, float weight) {
      experts[token * problem.top_k + choice] = expert;
      if (blockIdx.x != 0) return;
      write_at(problem.ids.address({}, token, choice), expert);
      problem.weights.store({}, token, choice, weight);
    });
  }
  __syncthreads();
  const int own = ptx::lane_index() < problem.tokens * problem.top_k ? experts[ptx::lane_index()] : -1;
  fence_async_proxy();
  __syncthreads();
  return own;
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kStripThreads, 2)
    first_layer(const __grid_constant__ ExpertsParams params) {
  if (!touch_parameters<sizeof(params.maps)>(params)) return;
  const FewSlotsProblem& problem = params.problem;
  const BlockUnits units(params.plan);
  const int shift = problem.epilogue.activation.gated() ? 1 : 0;
  int own_expert = 0;
  const auto strip_at = [&](int strip) {
    const auto [slot, unit] = params.row_units.divide(units.first + (strip >> shift));
    return Strip{&params.maps[strip & shift], __shfl_sync(~0U, own_expert, slot), unit * kRowsInStrip,
                 params.top_k.divide(slot).quotient};
  };
  StripBlock<kDtype, decltype(strip_at)> block(params.plan, units.count << shift, strip_at);
  if (static_cast<int>(threadIdx.x) <= shift) ptx::prefetch_tensor_map(params.maps[threadIdx.x]);
  ptx::wait_for_previous_kernel();
  const bool routes = problem.route.tokens > 0;
  own_expert = routes ? route_own_slot(params) : expert_of(params, ptx::lane_index());
  block.start_loads();
  if (routes && blockIdx.x == 0) {
    __threadfence();
    __syncthreads();
  }
  block.hold_inputs(problem.x);
  block.multiply();
#pragma unroll 1
  for (auto own = static_cast<int>(threadIdx.x); own < round_up(units.count * kRowsInStrip, kWarpSize);
       own += kStripThreads) {
    const auto [slot, unit] = params.row_units.divide(units.first + own / kRowsInStrip);
    const int expert = __shfl_sync(~0U, own_expert, slot);
    if (own >= units.count * kRowsInStrip) continue;
    const auto sum = [&](int half) {
      return block.sum((own / kRowsInStrip << shift) + half, 0, own % kRowsInStrip);
    };
    const int column = unit * kRowsInStrip + own % kRowsInStrip;
    const float value = expert < 0 ? 0
                                   : problem.epilogue.template apply<ptx::FastMath>(
                                         {0, expert}, 0, column, sum(0), shift != 0 ? sum(1) : 0);
    params.hidden.store({}, slot, column, value);
  }
}

// Only the hidden layer needs the PDL wait: the first launch passed its own before this one began.
template <Dtype kDtype>
__global__ void __launch_bounds__(kStripThreads, 2)
    second_layer(const __grid_constant__ ExpertsParams params) {
  if (!touch_parameters<sizeof(params.maps)>(params)) return;
  const FewSlotsProblem& problem = params.problem;
  const CombineProblem& combine = problem.combine;
  const BlockUnits units(params.plan);
  const int top_k = params.top_k.divisor();
  const int own_expert = expert_of(params, ptx::lane_index());
  const auto strip_at = [&](int strip) {
    const auto [in_block, choice] = params.top_k.divide(strip);
    const auto [token, unit] = params.row_units.divide(units.first + in_block);
    const int slot = token * top_k + choice;
    return Strip{params.maps, __shfl_sync(~0U, own_expert, slot), unit * kRowsInStrip, slot};
  };
  StripBlock<kDtype, decltype(strip_at)> block(params.plan, units.count * top_k, strip_at);
  block.start_loads();
  const auto [own_token, own_choice] = params.top_k.divide(ptx::lane_index());
  const float own_weight = own_expert < 0 ? 0 : combine.weights.load({}, own_token, own_choice);
  // The plan gives a thread at most one result.
  const int in_block = static_cast<int>(threadIdx.x) / kRowsInStrip;
  const auto [token, unit] = params.row_units.divide(units.first + min(in_block, units.count - 1));
  const int column = unit * kRowsInStrip + static_cast<int>(threadIdx.x) % kRowsInStrip;
  const float residual = combine.residual.present() ? combine.residual.load({}, token, column) : -0.0F;
  ptx::wait_for_previous_kernel();
  block.hold_inputs(params.hidden);
  block.multiply();
  if (ptx::warp_index() * kWarpSize >= units.count * kRowsInStrip) return;
  float result = 0;
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    const int expert = __shfl_sync(~0U, own_expert, token * top_k + choice);
    const float weight = __shfl_sync(~0U, own_weight, token * top_k + choice);
    if (expert < 0 || in_block >= units.count) continue;
    float term = block.sum(in_block * top_k + choice, 0, column % kRowsInStrip);
    if (problem.down_bias.present()) term += problem.down_bias.load({0, expert}, 0, column);
    result += weight * upcast(round_to(term, combine.out.dtype), combine.out.dtype);
  }
  if (in_block < units.count) combine.out.store({}, token, column, result + residual);
}

}  // namespace

void launch_plain_experts(const Queue& queue, const FewSlotsProblem& problem, const GpuFewSlotsPlan& plan,
                          std::byte* workspace) {
  const bool is_float16 = problem.x.dtype == Dtype::kFloat16;
  const Routing& routing = problem.combine.routing;
  const auto run = [&](auto kernel, const StripPlan& strips, int64_t columns,
                       std::initializer_list<Matrix> weights) {
    ExpertsParams params{{},
                         strips,
                         FastDivisor(static_cast<int>(routing.top_k)),
                         FastDivisor(static_cast<int>(columns / kRowsInStrip)),
                         {workspace, problem.x.dtype, problem.hidden, 1},
                         problem};
    for (int i = 0; const Matrix& weight : weights) {
      if (weight.present()) encode_strip_map(params.maps[i++], weight, {columns, strips.k}, routing.experts);
    }
    launch(queue, reinterpret_cast<const void*>(kernel),
           {static_cast<unsigned>(strips.blocks()), kStripThreads, strips.shared_bytes}, &params);
  };
  run(is_float16 ? &first_layer<Dtype::kFloat16> : &first_layer<Dtype::kBfloat16>, plan.layers[0],
      problem.hidden, {problem.gate.values, problem.up.values});
  run(is_float16 ? &second_layer<Dtype::kFloat16> : &second_layer<Dtype::kBfloat16>, plan.layers[1],
      problem.combine.columns, {problem.down.values});
}

}  // namespace ridgeline::gpu
