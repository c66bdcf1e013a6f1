// The group norm layout that reads x once: a block has an SM to itself, and keeps its slice in shared memory.
#pragma once

#include "backend/cuda/common/norm/group_layouts.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"

namespace ridgeline::gpu {

// This needs 16-bit values and groups of at least one vector. A vector then spans at most two groups, with
// its head in one and its tail in the next.
template <Dtype kDtype>
class HeldStrip : public ChannelStrip<kDtype> {
 public:
  static constexpr int kThreads = kHoldingThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr bool kHolds = true;

  using ChannelStrip<kDtype>::ChannelStrip;

  RL_DEVICE void fetch() {
    const Matrix& x = params_.problem.x;
    const std::byte* address = this->first_vector(x);
#pragma unroll 2
    for (int i = 0; i < count_; ++i, address += this->step(x))
      ptx::copy_16_bytes(ptx::shared_address(held(i)), address);
    ChannelStrip<kDtype>::fetch();
  }

  // Returns the moments of this team's group. A pixel's heads and tails are numbered in order, with an empty
  // tail where a vector ends its group.
  RL_DEVICE Part measure(const Team& team) const {
    GroupShared& shared = GroupShared::get();
    const int channels = params_.channels.divisor();
    const int lanes = params_.lanes.divisor();
    const auto [group, in_group] = params_.channels.divide(in_strip_);
    const int head_length = channels - in_group;
    ptx::wait_for_copied_words();
    if (lane_ < lanes) {
      const Ends ends = measure_ends(smaller(head_length, int{kVectorValues}));
      Part* own = &shared.parts[(in_strip_ / kVectorValues + group) * lanes + lane_];
      own[0] = ends.head;
      if (head_length <= kVectorValues) own[lanes] = ends.tail;
    }
    __syncthreads();
    const auto first_part = [&](int index) { return (index * channels / kVectorValues + index) * lanes; };
    const int first = first_part(team.index());
    return merged(team, team.index() < params_.plan.strip_groups ? first_part(team.index() + 1) - first : 0,
                  static_cast<float>(slice_.pixels) * static_cast<float>(channels),
                  [&](int index) { return shared.parts[first + index]; });
  }

  template <class Function>
  RL_DEVICE void write(Function&& activation) const {
    const Matrix& out = params_.problem.out;
    std::byte* address = this->first_vector(out);
#pragma unroll 1
    for (int i = 0; i < count_; ++i, address += this->step(out))
      this->normalised(Packed::at(held(i)), activation).store(address);
  }

 private:
  using Packed = PackedVector<kDtype>;
  using ChannelStrip<kDtype>::params_;
  using ChannelStrip<kDtype>::slice_;
  using ChannelStrip<kDtype>::lane_;
  using ChannelStrip<kDtype>::count_;
  using ChannelStrip<kDtype>::in_strip_;

  struct Ends {
    Part head;
    Part tail;
  };

  // Returns the address of the thread's `index`th vector in shared memory. A thread reads only what it
  // copied.
  RL_DEVICE std::byte* held(int index) const {
    return ptx::dynamic_shared_memory() + sizeof(GroupShared) +
           (index * params_.plan.threads + threadIdx.x) * Packed::kBytes;
  }

  // Computes the moments of the head and the tail in one pass, from distances to one of their values. With so
  // few values, that loses at most 8 of fp32's 24 bits.
  RL_DEVICE Ends measure_ends(int head_length) const {
    const Packed first = Packed::at(held(0), count_ > 0);
    VectorValues pivots;
    VectorValues sums = {};
    VectorValues squares = {};
#pragma unroll
    for (int j = 0; j < kVectorValues; ++j) pivots[j] = j < head_length ? first[0] : first[kVectorValues - 1];
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const Packed vector = Packed::at(held(i));
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) {
        const float distance = vector[j] - pivots[j];
        sums[j] += distance;
        squares[j] = fmaf(distance, distance, squares[j]);
      }
    }
    const auto part = [&](bool head, float pivot) {
      float sum = 0;
      float square = 0;
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) {
        if ((j < head_length) != head) continue;
        sum += sums[j];
        square += squares[j];
      }
      const auto count = static_cast<float>(count_ * (head ? head_length : kVectorValues - head_length));
      const float shift = sum * ptx::FastMath::reciprocal(fmaxf(count, 1));
      return count > 0 ? Part{count, pivot + shift, fmaf(-shift, sum, square)} : Part{};
    };
    return {part(true, first[0]), part(false, first[kVectorValues - 1])};
  }
};

}  // namespace ridgeline::gpu
