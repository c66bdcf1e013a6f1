// wgmma: warpgroup matrix multiplication on Hopper's tensor cores.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::ptx {

// d[64, kWidth] (+)= a[64, 32 bytes] x b[kWidth, 32 bytes]^T, both in shared memory. fp32 multiplies as TF32.
// A thread's d[4j + 2h + c] is row 16 warp + lane / 4 + 8h, column 8j + 2 (lane % 4) + c.
template <Dtype kDtype, int kWidth>
struct Wgmma;

// A wgmma whose a is in registers. A thread's a[h] and a[2 + h] come from its row h: they are the (lane %
// 4)th word of the row's first 16 bytes and of its second 16.
template <Dtype kDtype, int kWidth>
struct RegisterWgmma;

#include "wgmma_shapes.inc"

// Returns the low word of a tile's matrix descriptor. An MN-major tile is cut into swizzle atoms 64 wide and
// `atom_bytes` apart; a K-major tile ignores that field. In a cluster, address bits from 2^18 up name the
// block.
RL_DEVICE uint32_t tile_origin(uint32_t shared_address, uint32_t atom_bytes) {
  return (atom_bytes / 16 << 16) | (shared_address % (1 << 18) / 16);
}

RL_DEVICE uint32_t advanced(uint32_t origin, uint32_t bytes) { return origin + bytes / 16; }

// Returns the descriptor of a tile with the 128-byte swizzle, whose groups of eight rows lie 1024 bytes
// apart.
RL_DEVICE uint64_t swizzled_descriptor(uint32_t origin) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kGroupStride | origin;
}

RL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
RL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Stops the compiler from moving a use of the accumulators across this point: it does not know that wgmma
// writes them asynchronously.
template <int kCount>
RL_DEVICE void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}
template <int kCount>
RL_DEVICE void pin_registers(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

// Tells the compiler that the registers hold nothing worth keeping. It emits no instruction.
template <int kCount>
RL_DEVICE void discard_registers(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "=f"(value));
}
template <int kCount>
RL_DEVICE void discard_registers(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "=r"(value));
}

}  // namespace ridgeline::ptx
