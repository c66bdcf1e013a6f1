// FlashAttention on Hopper: a persistent, warp-specialised kernel. This file sets up the roles and their
// barriers.
#pragma once

#include <type_traits>

#include "backend/cuda/common/sync/parameters.cuh"
#include "backend/cuda/sm90/attention/consumer.cuh"
#include "backend/cuda/sm90/attention/loaders.cuh"
#include "backend/cuda/sm90/attention/warm_up.cuh"
#include "backend/cuda/sm90/attention/wide_consumers.cuh"
#include "backend/cuda/sm90/pipeline/warp_roles.cuh"

namespace ridgeline::gpu {

inline constexpr int kWarpsPerConsumer = kWarpgroupSize / kWarpSize;

// The producer warps, each of which fills one pipeline.
enum AttentionRole : uint8_t { kWorkRole, kQueryRole, kKeyRole, kValueRole };

template <class Traits>
RL_DEVICE void initialise_pipeline(const AttentionParams& params, int role) {
  constexpr int kLoaders = Traits::kSharesValues ? 2 : 3;
  const int warps = (Traits::kWide ? Traits::kConsumers : params.consumers) * kWarpsPerConsumer;
  const int score_warps = Traits::kWide ? kWarpsPerConsumer : warps;
  const int value_warps = Traits::kWide ? warps - score_warps : warps;
  if (role == kWorkRole) Traits::work_pipeline().initialise(0, 1, 1, (warps + kLoaders) * kWarpSize);
  if (role == kQueryRole)
    Traits::query_pipeline().initialise(0, 1, 1, score_warps * (Traits::kHoldsQueries ? kWarpSize : 1));
  if (role == kKeyRole)
    Traits::key_pipeline().initialise(0, 1, 1, Traits::kSharesValues ? warps : score_warps);
  if (role == kValueRole && !Traits::kSharesValues) Traits::value_pipeline().initialise(0, 1, 1, value_warps);
  if (Traits::kWide && role == kValueRole)
    Traits::probability_pipeline().initialise(0, 1, kWarpgroupSize, value_warps * kWarpSize);
  if (Traits::kHasReductionBuffer && role == kWorkRole) Traits::reduction_buffer_barrier().initialise(1);
}

template <class Traits, class Loader>
RL_DEVICE void load_items(const AttentionParams& params) {
  Loader loader(params);
  WorkPipeline items(Traits::work_pipeline());
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (std::is_same_v<Loader, QueryLoader<Traits>> && !touch_pages(params)) return;
#pragma unroll 1
  for (; items.wait_for_item(); items.release()) loader.load(items.item());
}

template <class Traits>
RL_DEVICE void run_attention_consumer(const AttentionParams& params, int warp) {
  if (!touch_parameters<sizeof(params.maps)>(params)) return;
  ptx::grow_registers<Traits::kConsumerRegisters>();
  if constexpr (Traits::kConsumers == 1) prefetch_first_keys<Traits>(params);
  const ThreadPlace place{warp / kWarpsPerConsumer, warp * kWarpRows, ptx::lane_index()};
  if (place.consumer < params.consumers) AttentionConsumer<Traits>(params, place).run();
}

template <class Traits>
  requires Traits::kWide
RL_DEVICE void run_attention_consumer(const AttentionParams& params, int warp) {
  if (!touch_parameters<sizeof(params.maps)>(params)) return;
  const ThreadPlace place{warp / kWarpsPerConsumer, warp % kWarpsPerConsumer * kWarpRows, ptx::lane_index()};
  if (place.consumer == 0) {
    ptx::shrink_registers<kScoreConsumerRegisters>();
    ScoreConsumer<Traits>(params, place).run();
  } else {
    ptx::grow_registers<kValueConsumerRegisters>();
    ValueConsumer<Traits>(params, place).run();
  }
}

template <class Traits>
RL_DEVICE void run_attention_producer(const AttentionParams& params, int role) {
  if (role == kQueryRole) {
    load_items<Traits, QueryLoader<Traits>>(params);
  } else if (role == kKeyRole) {
    load_items<Traits, KeyLoader<Traits, false>>(params);
  } else if (role == kValueRole) {
    if constexpr (!Traits::kSharesValues) load_items<Traits, KeyLoader<Traits, true>>(params);
  } else {
    WorkPipeline(Traits::work_pipeline()).template schedule<Traits::kTakesMask>(params);
  }
}

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    hopper_attention(const __grid_constant__ AttentionParams params) {
  // Consumers raise their own register count, so that their parameters load before setmaxnreg can block.
  const WarpRoles<Traits::kConsumers * kWarpsPerConsumer, 0, Traits::kProducerRegisters> roles;
  const int role = roles.producer;
  if (role == kWorkRole && params.problem.paging.present()) prefetch_paging(params.problem);
  __syncwarp();
  roles.set_up([&]() __attribute__((always_inline)) {
    if (role < 0) {
      initialise_pipeline<Traits>(params, roles.warp);
    } else if (role == kQueryRole || (role != kWorkRole && params.key_box_rows > 0)) {
      prefetch_atom_maps(params, role - kQueryRole);
    }
  });
  clear_spare_columns<Traits, Traits::kRows>(params, Traits::query_pipeline());
  clear_spare_columns<Traits, Traits::kKeys>(params, Traits::key_pipeline());
  roles.run(
      Traits::kHasReductionBuffer && params.merges_in_cluster,
      [&]() __attribute__((always_inline)) { run_attention_consumer<Traits>(params, roles.warp); },
      [&]() __attribute__((always_inline)) { run_attention_producer<Traits>(params, role); });
}

template <int kTile, Dtype kDtype>
const void* attention_kernel_of(AttentionVariant variant) {
  constexpr AttentionTile kRow = kAttentionTiles[kTile];
  constexpr auto kSpecial = kRow.wide()                           ? AttentionVariant::kValuesInKeys
                            : kRow.takes_mask && !kRow.needs_mask ? AttentionVariant::kPlain
                                                                  : AttentionVariant::kGeneral;
  if (variant == kSpecial)
    return reinterpret_cast<const void*>(&hopper_attention<AttentionTraits<kTile, kDtype, kSpecial>>);
  return reinterpret_cast<const void*>(
      &hopper_attention<AttentionTraits<kTile, kDtype, AttentionVariant::kGeneral>>);
}

template <int kTile>
const void* attention_kernel([[maybe_unused]] Dtype dtype, AttentionVariant variant) {
#ifndef RIDGELINE_BFLOAT16_ONLY
  if (dtype == Dtype::kFloat16) return attention_kernel_of<kTile, Dtype::kFloat16>(variant);
#endif
  return attention_kernel_of<kTile, Dtype::kBfloat16>(variant);
}

}  // namespace ridgeline::gpu
