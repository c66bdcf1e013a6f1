// PTX that controls warps, blocks and grids.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"

namespace ridgeline::ptx {

// Returns true in one lane of a converged warp, the same lane each time.
RL_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

RL_DEVICE bool any_lane(bool flag) { return __any_sync(0xffffffffU, flag) != 0; }

// The shuffle tells the compiler that the index is uniform across the warp.
RL_DEVICE int warp_index() { return __shfl_sync(0xffffffffU, static_cast<int>(threadIdx.x / 32), 0); }
RL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// ptxas recomputes whatever derives from kernel parameters, even inside a hot loop. A shuffle hides where a
// value came from, so that it stays in a register. The whole warp must call these.
RL_DEVICE uint32_t keep(uint32_t value) { return __shfl_sync(0xffffffffU, value, lane_index()); }
RL_DEVICE uint32_t keep_uniform(uint32_t value) { return __shfl_sync(0xffffffffU, value, 0); }
// ptxas sees through a shuffle of a constant, but not through an addend that is zero in every launch.
RL_DEVICE uint32_t keep_constant(uint32_t value) { return keep(value + threadIdx.z); }
// Returns 0 in a way that keeps the computation of `value` from being optimised away.
RL_DEVICE uint32_t zero_from(uint32_t value) { return value & threadIdx.z; }

// Keeps the compiler from merging branches that differ only in which register they read into an indexed load,
// which would put the whole array in local memory.
RL_DEVICE float opaque_copy(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Keeps the compiler from splitting an address into its terms, and adding them again for every address that
// is derived from it.
RL_DEVICE const std::byte* opaque_copy(const std::byte* address) {
  asm volatile("" : "+l"(address));
  return address;
}

RL_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// Also returns whether any of the threads gave a true flag.
RL_DEVICE bool named_barrier_any(int id, int threads, bool flag) {
  uint32_t any = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(int{flag})
               : "memory");
  return any != 0;
}
RL_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
RL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
RL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Ends the kernel with an error, by a store that is both misaligned and out of range. In a kernel with a trap
// ptxas ignores setmaxnreg's budget, and a store to global memory makes the producers spill.
RL_DEVICE void fault() { asm volatile("st.volatile.shared.u32 [%0], 0;" ::"r"(0xfffff1) : "memory"); }

// Programmatic dependent launch (PDL): a kernel may start before the previous one has ended, and must call
// this PDL wait before it touches global memory. Our kernels trigger the next launch only after their own
// wait, so all kernels before the previous one have ended.
RL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
RL_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ridgeline::ptx
