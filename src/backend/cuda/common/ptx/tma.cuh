// PTX for TMA, on four-dimensional tensor maps. cuda::ptx has no cache hints or prefetches.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include <cstdint>

#include "backend/cuda/common/ptx/shared_memory.cuh"

namespace ridgeline::ptx {

// The coordinates of a TMA box, with the contiguous axis first.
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

// Encoded L2 cache policies. kNone is no policy at all, which createpolicy cannot make: its evict_normal
// costs up to 20% on loads that neighbouring SMs share.
enum class L2Policy : uint64_t { kNone = 0x1000000000000000, kEvictFirst = 0x12F0000000000000 };

RL_DEVICE void tma_load(void* destination, const CUtensorMap& map, BoxCorner at, uint64_t* barrier,
                        L2Policy policy = L2Policy::kNone) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Writes to the same place, and signals the same barrier, in each block whose rank is set in `blocks`.
RL_DEVICE void tma_multicast(void* destination, const CUtensorMap& map, BoxCorner at, uint64_t* barrier,
                             L2Policy policy, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier)), "h"(blocks),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// A filter position, as the offset from a window's first pixel.
struct Im2colOffset {
  uint16_t along_w;
  uint16_t along_h;
};

// An im2col load, for a map from encode_window_map. Each row of the box is the pixel at `filter_pos` in one
// window. The windows start at (channel, x, y, image), and continue past the ends of image rows and of
// images.
RL_DEVICE void tma_load_windows(void* destination, const CUtensorMap& map, BoxCorner at,
                                Im2colOffset filter_pos, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier)),
      "h"(filter_pos.along_w), "h"(filter_pos.along_h)
      : "memory");
}

RL_DEVICE void tma_multicast_windows(void* destination, const CUtensorMap& map, BoxCorner at,
                                     Im2colOffset filter_pos, uint64_t* barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier)),
      "h"(filter_pos.along_w), "h"(filter_pos.along_h), "h"(blocks)
      : "memory");
}

RL_DEVICE void tma_store(const CUtensorMap& map, BoxCorner at, const void* source) {
  const int32_t corner[] = {at.x, at.y, at.z, at.w};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, corner, source);
}

// Stores several adjacent boxes with one instruction, for a map from encode_run_map. Here `at.x` counts
// boxes.
RL_DEVICE void tma_store_run(const CUtensorMap& map, BoxCorner at, const void* source, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], "
      "[%6], %7;" ::"l"(&map),
      "r"(0), "r"(at.y), "r"(at.x), "r"(at.z), "r"(at.w), "r"(shared_address(source)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

}  // namespace ridgeline::ptx
