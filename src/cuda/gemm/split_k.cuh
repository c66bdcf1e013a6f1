// Adds up the parts of a split K inside the cluster: no workspace, no atomics, and a fixed order.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/traits.cuh"
#include "cuda/pipeline/barrier.cuh"

namespace ridgeline::gpu {

// The rows of warp w belong to part w % splits. The other parts' warps write their registers straight into
// that block's shared memory and are done. Returns whether this warp now holds complete sums.
template <class Traits>
RL_DEVICE bool gather_split_sums(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                                 std::byte* shared, Barrier& arrived, typename Traits::Sums& sums) {
  constexpr int kVectorsPerBlock = Traits::kColumns / 8;
  constexpr int kPartVectors = Traits::kRowBlocks * kVectorsPerBlock * kWarpSize;
  const ClusterShape cluster = params.scheduler.cluster();
  const int senders = cluster.splits - 1;
  const auto [owned_before, owner] = params.scheduler.splits().divide(warp.index);
  auto* inbox = reinterpret_cast<float4*>(shared + params.layout.partial_sums) +
                owned_before * senders * kPartVectors + warp.lane;

  if (position.split != owner) {
    const int rank = (owner * cluster.columns + position.column) * cluster.rows + position.row;
    const int sender = position.split < owner ? position.split : position.split - 1;
    const uint32_t destination = ptx::address_in_block(inbox + sender * kPartVectors, rank);
    const uint32_t barrier = ptx::address_in_block(&arrived, rank);
#pragma unroll
    for (int i = 0; i < Traits::kRowBlocks * kVectorsPerBlock; ++i) {
      const float* own = &sums[i / kVectorsPerBlock][i % kVectorsPerBlock * 4];
      ptx::send(destination + i * kWarpSize * sizeof(float4), barrier, own[0], own[1], own[2], own[3]);
    }
    return false;
  }

  if (warp.lane == 0) arrived.arrive_expecting(senders * kPartVectors * sizeof(float4));
  arrived.wait(0);
#pragma unroll 1
  for (int sender = 0; sender < senders; ++sender, inbox += kPartVectors) {
#pragma unroll
    for (int i = 0; i < Traits::kRowBlocks * kVectorsPerBlock; ++i) {
      float* own = &sums[i / kVectorsPerBlock][i % kVectorsPerBlock * 4];
      const float4 part = inbox[i * kWarpSize];
      own[0] += part.x;
      own[1] += part.y;
      own[2] += part.z;
      own[3] += part.w;
    }
  }
  return true;
}

}  // namespace ridgeline::gpu
