// CUDA's built-in variables and intrinsics, for a host compiler. This header is included ahead of every
// kernel.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <type_traits>

#include "emulator/machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define RL_DEVICE inline
#define __shared__ static  // Only kernels without clusters have such arrays, and their blocks run one by one.
#define __launch_bounds__(...)
#define __grid_constant__
#define __noinline__
#define __builtin_assume(condition) ridgeline::emulator::require(condition, "an assumption is false")
#define threadIdx (ridgeline::emulator::place().thread)
#define blockIdx (ridgeline::emulator::place().block)
#define gridDim (ridgeline::emulator::place().grid)

template <class First, class Second>
auto min(First first, Second second) {
  return std::min<std::common_type_t<First, Second>>(first, second);
}
template <class First, class Second>
auto max(First first, Second second) {
  return std::max<std::common_type_t<First, Second>>(first, second);
}

namespace ridgeline::emulator {

template <class T>
const LaneValues& among_all_lanes(const char* instruction, unsigned mask, T value) {
  require(mask == ~0U, "only whole warps are emulated");
  return exchange(instruction, std::bit_cast<uint32_t>(value));
}

}  // namespace ridgeline::emulator

inline float __saturatef(float x) { return std::fmin(std::fmax(x, 0.0F), 1.0F); }
inline void __syncthreads() { ridgeline::emulator::block_barrier(0, 0, true); }
inline void __threadfence() {}
inline void __syncwarp() { ridgeline::emulator::exchange("__syncwarp", 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  const auto& values = ridgeline::emulator::among_all_lanes("a shuffle", mask, value);
  return std::bit_cast<T>(static_cast<uint32_t>(values[lane & 31]));
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x) ^ distance);
}
inline unsigned __ballot_sync(unsigned mask, bool flag) {
  const auto& bits =
      ridgeline::emulator::among_all_lanes("a ballot", mask, unsigned{flag} << threadIdx.x % 32);
  return std::reduce(bits.begin(), bits.end());
}
template <class T>
T __reduce_add_sync(unsigned mask, T value) {
  const auto& values = ridgeline::emulator::among_all_lanes("a sum", mask, value);
  return static_cast<T>(std::reduce(values.begin(), values.end()));
}
inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return std::ranges::max(ridgeline::emulator::among_all_lanes("a maximum", mask, value));
}

inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
  const auto& values = ridgeline::emulator::among_all_lanes("a union", mask, value);
  return std::reduce(values.begin(), values.end(), uint64_t{0}, std::bit_or());
}

// A block's threads take turns, so any addition is atomic.
inline void atomicAdd(unsigned* address, unsigned value) { *address += value; }

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t both = uint64_t{high} << 32 | low;
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= (both >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return bytes;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
