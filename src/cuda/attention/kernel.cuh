// Attention on Hopper: a persistent, warp-specialised kernel. This file owns the roles and their barriers.
#pragma once

#include "cuda/attention/consumer.cuh"
#include "cuda/attention/loaders.cuh"
#include "cuda/ptx/global_memory.cuh"

namespace ridgeline::gpu {

// The producer warps, and the rings that they fill.
enum AttentionRole : uint8_t { kWorkRole, kQueryRole, kKeyRole, kValueRole };

template <class Traits>
RL_DEVICE void initialise_ring(const AttentionParams& params, int role) {
  constexpr int kLoaders = 3;
  const int warps = params.consumers * kWarpgroupSize / kWarpSize;
  const int key_arrivals = KeyLoader<Traits, false>::arrivals(params);
  if (role == kWorkRole) Traits::work_ring().initialise(0, 1, 1, (warps + kLoaders) * kWarpSize);
  if (role == kQueryRole)
    Traits::query_ring().initialise(0, 1, 1, warps * (Traits::kHoldsQueries ? kWarpSize : 1));
  if (role == kKeyRole) Traits::key_ring().initialise(0, 1, key_arrivals, warps);
  if (role == kValueRole) Traits::value_ring().initialise(0, 1, key_arrivals, warps);
}

// A decode's first load waits for a length and then for a page, and both may be cold. Each thread of a warp
// in every block asks L2 for a little of them, which is harmless even while the previous kernel writes them.
RL_DEVICE void prefetch_paging(const AttentionProblem& problem) {
  constexpr int kEntriesAtOnce = 8;
  const Paging& paging = problem.paging;
  const int runs = ceil_div(problem.keys >> paging.page_shift, kEntriesAtOnce);
  const auto own = static_cast<int>(ptx::lane_index() * gridDim.x + blockIdx.x);
  const int row = own / runs;
  if (row >= problem.sequences - (problem.packed() ? 2 : 0)) return;
  if (own % runs == 0) ptx::prefetch(paging.lengths.address(0, row));
  ptx::prefetch(paging.table.address(row, int64_t{own % runs} * kEntriesAtOnce));
}

template <class Traits, class Loader>
RL_DEVICE void load_items(const AttentionParams& params) {
  Loader loader(params);
  WorkRing items(Traits::work_ring());
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (; items.wait_for_item(); items.release()) loader.load(items.item());
  ptx::wait_for_copied_words();
}

template <class Traits>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    hopper_attention(const __grid_constant__ AttentionParams params) {
  constexpr int kWarpsPerConsumer = kWarpgroupSize / kWarpSize;
  const int warp = ptx::warp_index();
  const int role = warp - kAttentionConsumers * kWarpsPerConsumer;
  if (role == kWorkRole && params.problem.paging.present()) prefetch_paging(params.problem);
  __syncwarp();
  if (ptx::elect_one()) {
    if (role < 0) {
      initialise_ring<Traits>(params, warp);
    } else if (role == kQueryRole) {
      ptx::prefetch_tensor_map(params.query_map);
    } else if (role != kWorkRole && !params.problem.paging.present()) {
      ptx::prefetch_tensor_map(params.key_maps[role - kKeyRole]);
    }
  }
  __syncwarp();
  publish_barriers(false);

  if (role < 0) {
    ptx::grow_registers<Traits::kConsumerRegisters>();
    const ThreadPlace place{warp / kWarpsPerConsumer, warp * kWarpRows, ptx::lane_index()};
    if (place.consumer < params.consumers) consume_attention<Traits>(params, place);
  } else {
    ptx::shrink_registers<Traits::kProducerRegisters>();
    if (role == kQueryRole) {
      load_items<Traits, QueryLoader<Traits>>(params);
    } else if (role == kKeyRole) {
      load_items<Traits, KeyLoader<Traits, false>>(params);
    } else if (role == kValueRole) {
      load_items<Traits, KeyLoader<Traits, true>>(params);
    } else if (ptx::elect_one()) {
      WorkRing(Traits::work_ring()).schedule(params);
    }
  }
}

template <int kTile>
const void* attention_kernel([[maybe_unused]] Dtype dtype) {
#ifndef RIDGELINE_BFLOAT16_ONLY
  if (dtype == Dtype::kFloat16)
    return reinterpret_cast<const void*>(&hopper_attention<AttentionTraits<kTile, Dtype::kFloat16>>);
#endif
  return reinterpret_cast<const void*>(&hopper_attention<AttentionTraits<kTile, Dtype::kBfloat16>>);
}

}  // namespace ridgeline::gpu
