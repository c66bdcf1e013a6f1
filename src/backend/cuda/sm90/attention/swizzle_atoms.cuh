// The layout of Q, K and V in shared memory: rows are cut into swizzle atoms of kAtomColumns.
#pragma once

#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

// Returns the TMA coordinate for an index. A tensor map has size 1 along an axis that is broadcast.
RL_DEVICE int along(int64_t stride, int index) { return stride != 0 ? index : 0; }

RL_DEVICE void prefetch_atom_maps(const AttentionParams& params, int input) {
  const int columns = params.copied_columns[input];
  if (columns >= kAtomColumns) ptx::prefetch_tensor_map(params.maps[input].whole);
  if (columns % kAtomColumns != 0) ptx::prefetch_tensor_map(params.maps[input].rest);
}

// Calls visit(atom, map, corner) for each TMA box of the rows that start at `corner`.
template <int kMostColumns, class Visit>
RL_DEVICE void for_each_atom(const AtomMaps& maps, int columns, ptx::BoxCorner corner, Visit&& visit) {
#pragma unroll
  for (int atom = 0; atom * kAtomColumns < kMostColumns; ++atom, corner.x += kAtomColumns) {
    const int left = columns - atom * kAtomColumns;
    if (left > 0) visit(atom, left < kAtomColumns ? maps.rest : maps.whole, corner);
  }
}

// Zeroes the columns of Q or K that the GEMM reads but no TMA box writes. The whole block must call this.
template <class Traits, int kRows>
RL_DEVICE void clear_spare_columns(const AttentionParams& params, const Pipeline& pipeline) {
  constexpr int kAtomBytes = kRows * kStageKBytes;
  constexpr int kAtoms = ceil_div(Traits::kHeadDim, kAtomColumns);
  constexpr int kUnitsInRow = kAtomColumns / kUnitColumns;
#pragma unroll 1
  for (unsigned unit = params.copied_columns[kQueryInput] / kUnitColumns;
       unit < Traits::kHeadDim / kUnitColumns; ++unit) {
#pragma unroll 1
    for (unsigned row = threadIdx.x; row < pipeline.size() * kRows; row += Traits::kThreads) {
      std::byte* atom = pipeline.first_stage() + (row / kRows * kAtoms + unit / kUnitsInRow) * kAtomBytes;
      reinterpret_cast<uint4*>(atom + row % kRows * kStageKBytes)[(unit ^ row) % kUnitsInRow] = {};
    }
    fence_async_proxy();
  }
}

}  // namespace ridgeline::gpu
