// A team is a power-of-two number of neighbouring threads in a block, which all-reduce values in a fixed
// order.
#pragma once

#include "backend/cuda/plan/norm/gpu_plan.h"

namespace ridgeline::gpu {

class Team {
 public:
  static constexpr uint32_t kWholeWarp = 0xffffffffU;

  using Scratch = float[2][kLargestRowTeam / 32];  // The scratch space must be in shared memory.

  RL_DEVICE Team(int size, Scratch& by_warp) : size_(size), by_warp_(by_warp) {}

  RL_DEVICE int size() const { return size_; }
  RL_DEVICE int member() const { return static_cast<int>(threadIdx.x) & (size_ - 1); }
  RL_DEVICE int index() const { return static_cast<int>(threadIdx.x) >> (__ffs(size_) - 1); }

  // Sums each value over the team, and gives every member the same bits. The whole block must call this.
  template <int kCount>
  RL_DEVICE void add_up(float (&values)[kCount]) const {
    static_assert(kCount <= 2);
    add_among_lanes(values, size_);
    if (size_ <= 32) return;
    const int warps = size_ / 32;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (threadIdx.x % 32 == 0) by_warp_[i][threadIdx.x / 32] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = by_warp_[i][index() * warps + (member() & (warps - 1))];
    add_among_lanes(values, warps);
  }

  RL_DEVICE float sum(float value) const {
    float values[] = {value};
    add_up(values);
    return values[0];
  }

  // The whole block must call this too.
  RL_DEVICE uint32_t maximum(uint32_t value) const {
    const auto among = [&](int lanes) {
      for (int distance = 1; distance < min(lanes, 32); distance *= 2)
        value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
    };
    among(size_);
    if (size_ <= 32) return value;
    const int warps = size_ / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) by_warp_[0][threadIdx.x / 32] = same_bits<float>(value);
    __syncthreads();
    value = same_bits<uint32_t>(by_warp_[0][index() * warps + (member() & (warps - 1))]);
    among(warps);
    return value;
  }

  template <int kCount>
  RL_DEVICE static void add_among_lanes(float (&values)[kCount], int lanes) {
    const auto add_up_to = [&](int limit) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= limit) break;
#pragma unroll
        for (float& value : values) value += __shfl_xor_sync(kWholeWarp, value, distance);
      }
    };
    // A constant limit spares a whole warp the branches between its shuffles.
    lanes >= 32 ? add_up_to(32) : add_up_to(lanes);
  }

 private:
  int size_;
  Scratch& by_warp_;
};

}  // namespace ridgeline::gpu
