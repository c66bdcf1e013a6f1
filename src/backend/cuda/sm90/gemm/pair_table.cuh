// Upcasts two FP4 values at once through a lookup table in shared memory. That takes two instructions, where
// byte permutes take more than four, and neither uses the integer pipe, which the permutes fill.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/sm90/gemm/traits.cuh"
#include "core/narrow.h"

namespace ridgeline::gpu {

// The table holds each byte's two values in A's type. Each lane has a copy of its own, in one bank.
template <class Traits>
class PairTable {
 public:
  // All consumer threads must construct it together.
  RL_DEVICE PairTable(std::byte* memory, const ConsumerWarp& warp) {
    if constexpr (Traits::kHasPairTable) {
      fill(reinterpret_cast<uint4*>(memory), warp.index * kWarpSize + warp.lane);
      column_ = ptx::keep(ptx::shared_address(memory) + warp.lane * sizeof(uint32_t));
      own_byte_ = ptx::keep(uint32_t{kEntryBytes} << warp.lane % 4 * 8);
    }
  }

  // Returns the two values of byte lane % 4 of `codes`.
  RL_DEVICE uint32_t operator()(uint32_t codes) const {
    return ptx::load_word(ptx::add_byte_products(codes, own_byte_, column_));
  }

 private:
  static constexpr int kEntryBytes = kWarpSize * sizeof(uint32_t);
  static constexpr int kUnitsInEntry = kEntryBytes / sizeof(uint4);
  static constexpr int kThreads = Traits::kConsumerWarps * kWarpSize;
  static constexpr int kFilledBarrier = 15;  // The epilogue numbers its named barriers from 1.

  RL_DEVICE static void fill(uint4* units, unsigned thread) {
#pragma unroll 1
    for (unsigned unit = thread; unit < kPairTableBytes / sizeof(uint4); unit += kThreads) {
      const unsigned byte = unit / kUnitsInEntry;
      const uint32_t pair = ptx::round_pair<Traits::kDtype>(E2m1::upcast(byte % 16), E2m1::upcast(byte / 16));
      units[unit] = {pair, pair, pair, pair};
    }
    ptx::named_barrier_sync(kFilledBarrier, kThreads);
  }

  uint32_t column_ = 0;
  uint32_t own_byte_ = 0;
};

}  // namespace ridgeline::gpu
