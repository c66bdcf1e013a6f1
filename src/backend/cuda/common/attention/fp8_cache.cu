// The kernel for FP8 caches. A block takes one work item, and merges its warps' results through shared
// memory.
#include "backend/cuda/common/attention/fp8_cache.h"

#include <utility>

#include "backend/cuda/common/attention/fp8_cache_warp.cuh"
#include "backend/cuda/common/attention/merge.cuh"

namespace ridgeline::gpu {
namespace {

template <class Traits>
using Parts = float4[kWarpRows][Traits::kWays][Traits::kPartQuads];

template <class Traits>
RL_DEVICE void merge_warps(const AttentionParams& params, const AttentionWork& work,
                           const Parts<Traits>& parts) {
  constexpr int kQuads = Traits::kPartQuads - kTotalQuads;
  const AttentionProblem& problem = params.problem;
  const float unit = problem.v_scales.load({0, work.kv_head}, 0, 0) / Traits::kProbabilityUnit;
#pragma unroll 1
  for (auto index = static_cast<int>(threadIdx.x); index < params.scheduler.rows_of(work) * kQuads;
       index += kPortableAttentionThreads) {
    const int quad = index % kQuads;
    const auto [query, head] = params.scheduler.row_of(work, index / kQuads);
    const ResultRow row{{work.batch, head}, work.first_query + query};
    MergedQuad merged;
    merged.add<Traits::kWays>(parts[index / kQuads][0], Traits::kWays, Traits::kPartQuads, quad);
#pragma unroll
    for (float& sum : merged.weighted) sum *= unit;
    if (params.partial.parts != nullptr) {
      float4* part = params.partial.of(params.scheduler.number_of_row(problem, work, index / kQuads)) +
                     work.split * Traits::kPartQuads;
      part[quad] = {merged.weighted[0], merged.weighted[1], merged.weighted[2], merged.weighted[3]};
      if (quad < kTotalQuads) part[kQuads + quad] = {merged.total.most, merged.total.sum, 0, 0};
    } else if (problem.out.dtype == Dtype::kBfloat16) {
      merged.store<Dtype::kBfloat16>(problem, row, quad, problem.sink_of(head));
    } else {
      merged.store<Dtype::kFloat16>(problem, row, quad, problem.sink_of(head));
    }
  }
}

template <class Traits>
__global__ void __launch_bounds__(kPortableAttentionThreads, Traits::kBlocksPerSm)
    fp8_cache_attention(const __grid_constant__ AttentionParams params) {
  __shared__ Parts<Traits> parts;
  __shared__ typename Traits::Queries queries;
  __shared__ AttentionWork items[2];  // The mainloop has no registers for these.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
       step += static_cast<int>(gridDim.x)) {
    int count = 0;
    params.scheduler.for_each_item(params.problem, step, [&](const AttentionWork& item) {
      if (threadIdx.x == 0) items[count] = item;
      ++count;
    });
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const AttentionWork& work = items[index];
      Fp8CacheWarp<Traits> warp(params, work, queries, ptx::warp_index());
      warp.run();
      warp.write_parts(parts);
      __syncthreads();
      merge_warps<Traits>(params, work, parts);
      __syncthreads();
    }
  }
}

template <size_t... kTiles>
auto kernel_table(std::index_sequence<kTiles...> /*tiles*/) {
  return std::array{reinterpret_cast<const void*>(&fp8_cache_attention<Fp8CacheTraits<kTiles>>)...};
}

}  // namespace

void launch_fp8_cache_attention(const Queue& queue, const AttentionParams& params,
                                const GpuAttentionPlan& plan) {
  launch(
      queue, kernel_table(std::make_index_sequence<kFp8CacheTiles.size()>()) [plan.tile],
      { looping_grid(params.scheduler.steps(), queue.gpu, plan.sm_limit), kPortableAttentionThreads },
      &params);
}

}  // namespace ridgeline::gpu
