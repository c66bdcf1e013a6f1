// PTX for shared memory: addresses, distributed shared memory (DSMEM), cp.async, ldmatrix and stmatrix.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"

namespace ridgeline::ptx {

RL_DEVICE std::byte* dynamic_shared_memory() {
  extern __shared__ __align__(1024) std::byte bytes[];
  return bytes;
}

RL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns the DSMEM address of the same location in another block of the cluster.
RL_DEVICE uint32_t address_in_block(const void* pointer, int rank) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Arrives on another block's mbarrier. Unlike cuda::ptx's form this does not release at cluster scope, which
// would cost a full memory fence.
RL_DEVICE void arrive_remotely(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Stores 16 bytes into another block, and counts them on an mbarrier there. Both addresses come from
// address_in_block.
RL_DEVICE void send(uint32_t address, uint32_t barrier, float x, float y, float z, float w) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          address),
      "r"(barrier), "f"(x), "f"(y), "f"(z), "f"(w)
      : "memory");
}

RL_DEVICE uint32_t load_byte(uint32_t address) {
  uint32_t byte = 0;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address));
  return byte;
}
RL_DEVICE uint32_t load_16_bits(uint32_t address) {
  uint32_t bits = 0;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address));
  return bits;
}
RL_DEVICE uint32_t load_word(uint32_t address) {
  uint32_t word = 0;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}
RL_DEVICE uint4 load_16_bytes(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address));
  return words;
}

// Copies four bytes from global memory without waiting for them.
RL_DEVICE void copy_word(void* destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(destination)), "l"(source)
               : "memory");
}
// This form reads only the first `bytes`, and fills the rest with zeros.
RL_DEVICE void copy_word(void* destination, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(shared_address(destination)),
               "l"(source), "r"(bytes)
               : "memory");
}
// These two copy an aligned 16 bytes in the same ways, and bypass L1.
RL_DEVICE void copy_16_bytes(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}
RL_DEVICE void copy_16_bytes(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}
// Arrives on the barrier once this thread's copies so far have landed.
RL_DEVICE void arrive_after_copied_words(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
RL_DEVICE void wait_for_copied_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }
RL_DEVICE void commit_copied_words() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kGroupsStillPending>
RL_DEVICE void wait_for_copied_words() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsStillPending) : "memory");
}

// stmatrix and ldmatrix move four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of
// matrix l / 8.
RL_DEVICE void store_matrices(uint32_t address, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
RL_DEVICE void store_matrices_transposed(uint32_t address, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
RL_DEVICE void load_matrices(uint32_t address, uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}
RL_DEVICE void load_matrices_transposed(uint32_t address, uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

}  // namespace ridgeline::ptx
