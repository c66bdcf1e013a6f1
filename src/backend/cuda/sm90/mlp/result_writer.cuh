// The fused MLP's epilogue, which takes a warp from accumulators to TMA stores, one swizzle atom at a time.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/sm90/mlp/params.cuh"

namespace ridgeline::gpu {

// A thread has this many pairs of columns of an atom, in each of its two rows.
inline constexpr int kAtomPairs = kMlpAtom / 8;

// Loads a thread's pairs from one atom of a row, with zeros past the end or if the row is null.
RL_DEVICE void load_pairs(const uint32_t* row, int first, int columns, uint32_t (&pairs)[kAtomPairs]) {
  const uint32_t* own = row + first / 2 + ptx::lane_index() % 4;
#pragma unroll
  for (int i = 0; i < kAtomPairs; ++i) pairs[i] = row != nullptr && first + 8 * i < columns ? own[4 * i] : 0;
}

// Adds pairs to one atom's accumulators, in the first or the second of a thread's rows.
template <Dtype kDtype>
RL_DEVICE void add_pairs(float* acc, int half, const uint32_t (&pairs)[kAtomPairs]) {
#pragma unroll
  for (int i = 0; i < 2 * kAtomPairs; ++i)
    acc[i / 2 * 4 + 2 * half + i % 2] += upcast(pairs[i / 2] >> i % 2 * 16, kDtype);
}

// Rounds 16 columns of an atom into the fragment that stmatrix and wgmma take.
template <Dtype kDtype>
RL_DEVICE void round_fragment(const float* acc, uint32_t (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = ptx::round_pair<kDtype>(acc[2 * i], acc[2 * i + 1]);
}

// Returns this lane's byte offset for ldmatrix or stmatrix, in the first 16 columns of 16 swizzled rows.
RL_DEVICE uint32_t fragment_offset() {
  const int lane = ptx::lane_index();
  return lane % kWarpRows * kStageKBytes + ((lane / kWarpRows ^ lane % 8) << 4);
}

template <Dtype kDtype, int kWidth>
RL_DEVICE void write_result(const MlpParams& params, int tile_row, float (&acc)[kWidth / 2]) {
  constexpr int kSlotBytes = kWarpRows * kStageKBytes;
  constexpr int kAtoms = kWidth / kMlpAtom;
  constexpr int kSlots = smaller(kAtoms, kMlpStoreSlots);
  const int warp = ptx::warp_index();
  const int first_row = tile_row + warp * kWarpRows;
  std::byte* slots =
      ptx::dynamic_shared_memory() + MlpLayout(kWidth).store_slots + warp * kMlpStoreSlots * kSlotBytes;
#pragma unroll
  for (int atom = 0; atom < kAtoms; ++atom) {
    float* own = acc + atom * kMlpAtom / 2;
    uint32_t pairs[2][kAtomPairs];
    load_pairs(params.b2, atom * kMlpAtom, params.outputs, pairs[0]);
    add_pairs<kDtype>(own, 0, pairs[0]);
    add_pairs<kDtype>(own, 1, pairs[0]);
    if (params.residual != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + ptx::lane_index() / 4 + 8 * half;
        load_pairs(params.residual + row * params.residual_row_pairs, atom * kMlpAtom,
                   row < params.rows ? params.outputs : 0, pairs[half]);
      }
      add_pairs<kDtype>(own, 0, pairs[0]);
      add_pairs<kDtype>(own, 1, pairs[1]);
    }

    std::byte* slot = slots + atom % kSlots * kSlotBytes;
    if (ptx::elect_one()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kSlots - 1>());
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kMlpAtom / 16; ++step) {
      uint32_t fragment[4];
      round_fragment<kDtype>(own + 8 * step, fragment);
      ptx::store_matrices(ptx::shared_address(slot) + (fragment_offset() ^ step << 5), fragment);
    }
    fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      if (first_row < params.rows && atom * kMlpAtom < params.outputs)
        ptx::tma_store(params.out_map, {atom * kMlpAtom, first_row}, slot);
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }
}

}  // namespace ridgeline::gpu
