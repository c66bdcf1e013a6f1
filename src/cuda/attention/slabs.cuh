// The rows of q, k or v in shared memory: cut into swizzled slabs of kSlabColumns.
#pragma once

#include "cuda/attention/traits.cuh"
#include "cuda/ptx/tma.cuh"

namespace ridgeline::gpu {

// A tensor map has size 1 along an axis that is broadcast.
RL_DEVICE int along(int64_t stride, int index) { return stride != 0 ? index : 0; }

RL_DEVICE void prefetch_slab_maps(const AttentionParams& params, int input) {
  const int columns = params.copied_columns[input];
  if (columns >= kSlabColumns) ptx::prefetch_tensor_map(params.maps[input].whole);
  if (columns % kSlabColumns != 0) ptx::prefetch_tensor_map(params.maps[input].rest);
}

// Calls visit(slab, map, corner) for each box of the rows at `corner`.
template <int kMostColumns, class Visit>
RL_DEVICE void for_each_slab(const SlabMaps& maps, int columns, ptx::BoxCorner corner, Visit&& visit) {
#pragma unroll
  for (int slab = 0; slab * kSlabColumns < kMostColumns; ++slab, corner.x += kSlabColumns) {
    const int left = columns - slab * kSlabColumns;
    if (left > 0) visit(slab, left < kSlabColumns ? maps.rest : maps.whole, corner);
  }
}

// Columns of q and k that the product reads, but no box writes. The whole block calls this.
template <class Traits, int kRows>
RL_DEVICE void clear_spare_columns(const AttentionParams& params, const Ring& ring) {
  constexpr int kSlabBytes = kRows * kStageDepthBytes;
  constexpr int kSlabs = ceil_div(Traits::kDepth, kSlabColumns);
  constexpr int kUnitsInRow = kSlabColumns / kUnitColumns;
#pragma unroll 1
  for (unsigned unit = params.copied_columns[kQueryInput] / kUnitColumns;
       unit < Traits::kDepth / kUnitColumns; ++unit) {
#pragma unroll 1
    for (unsigned row = threadIdx.x; row < ring.size() * kRows; row += Traits::kThreads) {
      std::byte* slab = ring.first_stage() + (row / kRows * kSlabs + unit / kUnitsInRow) * kSlabBytes;
      reinterpret_cast<uint4*>(slab + row % kRows * kStageDepthBytes)[(unit ^ row) % kUnitsInRow] = {};
    }
    fence_async_proxy();
  }
}

}  // namespace ridgeline::gpu
