// A mixture of FP8 experts for a few tokens, in two launches. Each slot is a GEMM of one row, so weights go
// straight from memory to registers, and each warp quantises the inputs that it needs for itself.
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/moe/gpu_plan.h"
#include "backend/cuda/sm90/strips/launch.h"
#include "core/scale_rule.h"

namespace ridgeline::gpu {
namespace {

constexpr unsigned kAllLanes = ~0U;
constexpr int kHalfRows = kWarpRows / 2;
constexpr int kFirstWarps = 4;
constexpr int kFirstBlocksOnSm = 6;
// Weights that wait in L2 are bound by latency, which more warps hide.
constexpr int kLeastSecondWarps = 8;
constexpr int kMostSecondWarps = 24;
static_assert(kMostFewSlotsChoices * kWarpRows <= kLeastSecondWarps * kWarpSize);

struct FewSlotsParams : FewSlotsProblem {
  Matrix hidden_values;
  FastDivisor top_k;
  FastDivisor block_rows[2];  // Of each layer's weights.
  int ways;                   // The second launch's warps that share a slot's K.
  int second_warps;
  bool prefetches;
};

// One row of an expert's weight, from the bytes that this lane loads on.
struct WeightRow {
  const std::byte* values;
  const float* scales;

  RL_DEVICE WeightRow(const Operand& weight, FastDivisor block_rows, BatchIndex expert, int row)
      : values(weight.values.address(expert, row, ptx::lane_index() % 4 * sizeof(uint4))),
        scales(reinterpret_cast<const float*>(weight.scales.address(
            expert, block_rows.divide(static_cast<int>(weight.first_row + row * weight.row_step)).quotient,
            0))) {}
};

// Returns the sums of this lane's two rows times one row of `input`, over every `step`th block of K from
// `block` on. The order along K is free, so a lane loads whole vectors of weights. Column g of the mma's B
// holds only the four inputs that go with the gth word of each lane, so that no input has to pass between
// lanes.
RL_DEVICE float2 multiply(const WeightRow (&rows)[2], const Operand& weight, const Matrix& input,
                          int64_t input_row, int block, int step, int blocks) {
  constexpr ScaleRule kRule{448};
  constexpr int kHalfBlock = kFp8StageK / 2;
  const int g = ptx::lane_index() / 4;
  const int own_inputs = g / 4 * kHalfBlock + ptx::lane_index() % 4 * 16 + g % 4 * 4;
  const int64_t scale_step = weight.block_columns == kFp8StageK ? weight.scales.column_stride : 0;
  float2 sums = {0.0F, 0.0F};
#pragma unroll 1
  for (; block < blocks; block += step) {
    Words<sizeof(uint4)> codes[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes[i / 2][i % 2] =
          read_at<Words<sizeof(uint4)>>(rows[i / 2].values + block * kFp8StageK + i % 2 * kHalfBlock);
    const float scales[] = {rows[0].scales[block * scale_step], rows[1].scales[block * scale_step]};
    float values[4];
    load_vector(input, {{}, input_row, block * kFp8StageK + own_inputs, 4}, values);

    uint32_t amax = 0;
#pragma unroll
    for (const float value : values) amax = max(amax, magnitude_bits(value));
    const BlockScale chosen = kRule.choose(__reduce_max_sync(kAllLanes, amax), 1.0F);
#pragma unroll
    for (float& value : values) value *= chosen.multiplier;
    const uint32_t inputs = round_four<E4m3>(values);

    const auto pair = [](uint32_t word, int half) {
      return ptx::upcast_e4m3_pair_to_float16(static_cast<uint16_t>(word >> 16 * half));
    };
    const uint32_t b[] = {pair(inputs, 0), pair(inputs, 1)};
    float acc[4] = {};
#pragma unroll
    for (int word = 0; word < 8; ++word) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = pair(codes[i % 2][word / 4].words[word % 4], i / 2);
      ptx::warp_mma<Dtype::kFloat16>(acc, a, word == g ? b[0] : 0, word == g ? b[1] : 0);
    }
    sums.x = fmaf(acc[0] + acc[1], chosen.scale * scales[0], sums.x);
    sums.y = fmaf(acc[2] + acc[3], chosen.scale * scales[1], sums.y);
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
    sums.y += __shfl_xor_sync(kAllLanes, sums.y, distance);
  }
  return sums;
}

// Prefetches the blocks that `multiply` will load after its first. The four lanes of a row take them in turn.
RL_DEVICE void prefetch_rows(const WeightRow (&rows)[2], int blocks) {
#pragma unroll 1
  for (int block = ptx::warp_index() + (ptx::lane_index() % 4 + 1) * kFirstWarps; block < blocks;
       block += 4 * kFirstWarps) {
    for (const WeightRow& row : rows) ptx::prefetch(row.values + block * kFp8StageK);
  }
}

// Prefetches this block's share of the expert's second layer.
RL_DEVICE void prefetch_down(const FewSlotsParams& params, BatchIndex expert) {
  const auto lines = static_cast<unsigned>(params.hidden / kFp8StageK);
  const auto share = static_cast<unsigned>(params.combine.columns / kWarpRows);
#pragma unroll 1
  for (unsigned line = blockIdx.x * share + threadIdx.x; line < (blockIdx.x + 1) * share;
       line += kFirstWarps * kWarpSize)
    ptx::prefetch(params.down.values.address(expert, line / lines, int64_t{line % lines} * kFp8StageK));
}

// A block makes eight hidden values of one slot. Its warps share K.
__global__ void __launch_bounds__(kFirstWarps* kWarpSize, kFirstBlocksOnSm)
    first_layer(const __grid_constant__ FewSlotsParams params) {
  __shared__ float2 partial_sums[kFirstWarps][kHalfRows];
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const auto [token, choice] = params.top_k.divide(static_cast<int>(blockIdx.y));
  const BatchIndex expert{0, params.combine.routing.expert_of(token, choice)};
  if (expert.inner == Routing::kElsewhere) return;

  const int warp = ptx::warp_index();
  const int g = ptx::lane_index() / 4;
  const int column = static_cast<int>(blockIdx.x) * kHalfRows + g;
  const WeightRow rows[] = {{params.gate, params.block_rows[0], expert, column},
                            {params.up, params.block_rows[0], expert, column}};
  const auto blocks = static_cast<int>(params.combine.columns / kFp8StageK);
  if (params.prefetches) {
    prefetch_rows(rows, blocks);
    prefetch_down(params, expert);
  }
  float2 sums = multiply(rows, params.gate, params.x, token, warp, kFirstWarps, blocks);
  const bool leads_row = ptx::lane_index() % 4 == 0;
  if (leads_row) partial_sums[warp][g] = sums;
  __syncthreads();
  if (warp > 0 || !leads_row) return;
#pragma unroll
  for (int other = 1; other < kFirstWarps; ++other)
    sums = {sums.x + partial_sums[other][g].x, sums.y + partial_sums[other][g].y};
  write_at(params.hidden_values.address({}, blockIdx.y, column),
           params.epilogue.apply<ptx::FastMath>(expert, 0, column, sums.x, sums.y));
}

// A block makes 16 results of one token. A part is one of the `ways` shares of a choice's K.
__global__ void __launch_bounds__(kMostSecondWarps* kWarpSize, 1)
    second_layer(const __grid_constant__ FewSlotsParams params) {
  __shared__ float partial_sums[kMostSecondWarps][kWarpRows];
  __shared__ float terms[kMostFewSlotsChoices][kWarpRows];
  const CombineProblem& combine = params.combine;
  const int top_k = params.top_k.divisor();
  const auto token = static_cast<int>(blockIdx.y);
  const int first_column = static_cast<int>(blockIdx.x) * kWarpRows;
  const int g = ptx::lane_index() / 4;
  const auto blocks = static_cast<int>(params.hidden / kFp8StageK);
  // Only the hidden layer needs the PDL wait: the first launch passed its own before this one began.
  const int own = static_cast<int>(threadIdx.x) % kWarpRows;
  const int own_choice = static_cast<int>(threadIdx.x) / kWarpRows;
  const int column = first_column + own;
  const BatchIndex own_expert{
      0, own_choice < top_k ? combine.routing.expert_of(token, own_choice) : Routing::kElsewhere};
  const bool has_term = own_expert.inner != Routing::kElsewhere;
  const float factor = has_term ? combine.weights.load({}, token, own_choice) : 0.0F;
  const float bias =
      has_term && params.down_bias.present() ? params.down_bias.load(own_expert, 0, column) : 0.0F;
#pragma unroll 1
  for (int part = ptx::warp_index(); part < top_k * params.ways; part += params.second_warps) {
    const auto [way, choice] = params.top_k.divide(part);
    const BatchIndex expert{0, combine.routing.expert_of(token, choice)};
    if (expert.inner == Routing::kElsewhere) continue;
    const WeightRow rows[] = {{params.down, params.block_rows[1], expert, first_column + g},
                              {params.down, params.block_rows[1], expert, first_column + kHalfRows + g}};
    ptx::wait_for_previous_kernel();
    const float2 sums =
        multiply(rows, params.down, params.hidden_values, token * top_k + choice, way, params.ways, blocks);
    if (ptx::lane_index() % 4 == 0) {
      partial_sums[part][g] = sums.x;
      partial_sums[part][kHalfRows + g] = sums.y;
    }
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  __syncthreads();

  float term = 0.0F;
  for (int way = 0; has_term && way < params.ways; ++way) term += partial_sums[way * top_k + own_choice][own];
  if (own_choice < top_k)
    terms[own_choice][own] = factor * upcast(round_to(term + bias, combine.out.dtype), combine.out.dtype);
  __syncthreads();
  if (threadIdx.x >= kWarpRows) return;
  float result = 0.0F;
  for (int choice = 0; choice < top_k; ++choice) result += terms[choice][own];
  if (combine.residual.present()) result += combine.residual.load({}, token, column);
  combine.out.store({}, token, column, result);
}

void launch_few_slots(const Queue& queue, const FewSlotsProblem& problem, const GpuFewSlotsPlan& plan,
                      std::byte* workspace) {
  if (!problem.quantizes) return launch_plain_experts(queue, problem, plan, workspace);
  const Routing& routing = problem.combine.routing;
  const auto top_k = static_cast<int>(routing.top_k);
  const int warps = plan.prefetches ? kMostSecondWarps : kLeastSecondWarps;
  const auto rows_of = [](const Operand& weight) {
    return FastDivisor(static_cast<int>(smaller<int64_t>(weight.block_rows, INT32_MAX)));
  };
  const FewSlotsParams params{problem,
                              {workspace, Dtype::kFloat32, problem.hidden, 1},
                              FastDivisor(top_k),
                              {rows_of(problem.gate), rows_of(problem.down)},
                              larger(1, warps / top_k),
                              warps,
                              plan.prefetches};
  launch(queue, reinterpret_cast<const void*>(&first_layer),
         {dim3(problem.hidden / kHalfRows, routing.slots()), kFirstWarps * kWarpSize}, &params);
  launch(queue, reinterpret_cast<const void*>(&second_layer),
         {dim3(problem.combine.columns / kWarpRows, routing.tokens), warps * kWarpSize}, &params);
}

const Registration kFewSlotsKernel(
    planned_kernel<FewSlotsProblem, GpuFewSlotsPlan, plan_gpu_few_slots, launch_few_slots>("few slots"));

}  // namespace
}  // namespace ridgeline::gpu
