// The copy engine (TMA), on four-dimensional tensor maps. No copy carries a cache policy: none helped, and an
// explicit evict_normal made loads that neighbouring SMs share up to 20% slower.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include <cstdint>

#include "cuda/ptx/shared_memory.cuh"

namespace ridgeline::ptx {

// Contiguous axis first.
struct BoxCorner {
  int x;
  int y;
  int z;
  int w;
};

RL_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

RL_DEVICE void tma_prefetch(const CUtensorMap& map, BoxCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

RL_DEVICE void tma_load(void* destination, const CUtensorMap& map, BoxCorner at, uint64_t* barrier) {
  const int32_t corner[] = {at.x, at.y, at.z, at.w};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, destination, &map,
                                  corner, barrier);
}

// Writes to the same place, and signals the same barrier, in each block whose rank is set in `blocks`.
RL_DEVICE void tma_multicast(void* destination, const CUtensorMap& map, BoxCorner at, uint64_t* barrier,
                             uint16_t blocks) {
  const int32_t corner[] = {at.x, at.y, at.z, at.w};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, destination, &map,
                                  corner, barrier, blocks);
}

RL_DEVICE void tma_store(const CUtensorMap& map, BoxCorner at, const void* source) {
  const int32_t corner[] = {at.x, at.y, at.z, at.w};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, corner, source);
}

}  // namespace ridgeline::ptx
