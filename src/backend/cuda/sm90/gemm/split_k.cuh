// The split-K reduction through distributed shared memory (DSMEM): no workspace, no atomics, and a fixed
// order.
#pragma once

#include "backend/cuda/common/sync/barrier.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"

namespace ridgeline::gpu {

// The rows of warp w belong to split w % splits. The other splits' warps write their accumulators straight
// into that block's DSMEM reduction buffer, and the owner's barrier counts the bytes. A grouped kernel may
// use the buffer for another tile, so its owner then tells each sender's barrier that it has read them.
template <class Traits>
class SplitKReduction {
 public:
  RL_DEVICE SplitKReduction(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                            std::byte* shared, Barrier& barrier)
      : params_(params), warp_(warp), position_(position), shared_(shared), barrier_(barrier) {}

  RL_DEVICE bool owns_rows() const {
    return params_.scheduler.splits().divide(warp_.index).remainder == position_.split;
  }

  // Returns whether this warp holds the complete accumulators afterwards.
  RL_DEVICE bool gather(typename Traits::Accumulators& acc) {
    const int senders = params_.scheduler.cluster().splits - 1;
    const auto [owned_before, owner] = params_.scheduler.splits().divide(warp_.index);
    const float4* reduction_buffer = reinterpret_cast<float4*>(shared_ + params_.layout.partial_sums) +
                                     owned_before * senders * kPartVectors + warp_.lane;
    if (position_.split == owner) {
      receive(reduction_buffer, senders, acc);
    } else {
      send(
          reduction_buffer + (position_.split < owner ? position_.split : position_.split - 1) * kPartVectors,
          owner, acc);
    }
    if constexpr (Traits::kGrouped) parity_ ^= 1;
    return position_.split == owner;
  }

  // A block must not exit while another can still signal it.
  RL_DEVICE void before_exit() {
    if constexpr (Traits::kGrouped) barrier_.wait(parity_ ^ 1);
  }

 private:
  static constexpr int kVectors = sizeof(typename Traits::Accumulators) / sizeof(float4);
  static constexpr int kPartVectors = kVectors * kWarpSize;

  template <int kCount>
  RL_DEVICE static float* vector_of(float (&acc)[kCount], int i) {
    return &acc[4 * i];
  }
  template <int kBlocks, int kCount>
  RL_DEVICE static float* vector_of(float (&acc)[kBlocks][kCount], int i) {
    return &acc[4 * i / kCount][4 * i % kCount];
  }

  RL_DEVICE int rank_of(int split) const {
    const ClusterShape cluster = params_.scheduler.cluster();
    return (split * cluster.columns + position_.column) * cluster.rows + position_.row;
  }

  RL_DEVICE void send(const float4* reduction_buffer, int owner, typename Traits::Accumulators& acc) {
    if constexpr (Traits::kGrouped) barrier_.wait(parity_ ^ 1);
    const uint32_t destination = ptx::address_in_block(reduction_buffer, rank_of(owner));
    const uint32_t counter = ptx::address_in_block(&barrier_, rank_of(owner));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* own = vector_of(acc, i);
      ptx::send(destination + i * kWarpSize * sizeof(float4), counter, own[0], own[1], own[2], own[3]);
    }
    if constexpr (Traits::kGrouped) __syncwarp();
  }

  RL_DEVICE void receive(const float4* reduction_buffer, int senders, typename Traits::Accumulators& acc) {
    if (warp_.lane == 0) barrier_.arrive_expecting(senders * kPartVectors * sizeof(float4));
    barrier_.wait(parity_);
#pragma unroll 1
    for (int sender = 0; sender < senders; ++sender, reduction_buffer += kPartVectors) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        float* own = vector_of(acc, i);
        const float4 part = reduction_buffer[i * kWarpSize];
        own[0] += part.x;
        own[1] += part.y;
        own[2] += part.z;
        own[3] += part.w;
      }
    }
    if constexpr (Traits::kGrouped) {
      __syncwarp();
      if (warp_.lane <= senders && warp_.lane != position_.split)
        ptx::arrive_remotely(ptx::address_in_block(&barrier_, rank_of(warp_.lane)));
    }
  }

  const GemmParams& params_;
  const ConsumerWarp& warp_;
  const ClusterPosition position_;
  std::byte* shared_;
  Barrier& barrier_;
  uint32_t parity_ = 0;
};

}  // namespace ridgeline::gpu
