// Takes a warp of the fused MLP from its sums to the stored result, a slab of columns at a time.
#pragma once

#include "cuda/mlp/params.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/tma.cuh"

namespace ridgeline::gpu {

inline constexpr int kSlabPairs = kMlpSlab / 8;  // Of columns, that a thread has in each of its two rows.

// A thread's pairs of a slab of a row, or zeros where there are none.
RL_DEVICE void load_pairs(const uint32_t* row, int first, int columns, uint32_t (&pairs)[kSlabPairs]) {
  const uint32_t* own = row + first / 2 + ptx::lane_index() % 4;
#pragma unroll
  for (int i = 0; i < kSlabPairs; ++i) pairs[i] = row != nullptr && first + 8 * i < columns ? own[4 * i] : 0;
}

// To a slab's sums, in the first or the second of a thread's rows.
template <Dtype kDtype>
RL_DEVICE void add_pairs(float* sums, int half, const uint32_t (&pairs)[kSlabPairs]) {
#pragma unroll
  for (int i = 0; i < 2 * kSlabPairs; ++i)
    sums[i / 2 * 4 + 2 * half + i % 2] += widen(pairs[i / 2] >> i % 2 * 16, kDtype);
}

// 16 columns of a slab, as stmatrix and wgmma take them.
template <Dtype kDtype>
RL_DEVICE void round_fragment(const float* sums, uint32_t (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = ptx::round_pair<kDtype>(sums[2 * i], sums[2 * i + 1]);
}

// Of this lane's row and unit, in the first 16 columns of 16 swizzled rows.
RL_DEVICE uint32_t fragment_offset() {
  const int lane = ptx::lane_index();
  return lane % kWarpRows * kStageDepthBytes + ((lane / kWarpRows ^ lane % 8) << 4);
}

template <Dtype kDtype, int kWidth>
RL_DEVICE void write_result(const MlpParams& params, int tile_row, float (&sums)[kWidth / 2]) {
  constexpr int kSlotBytes = kWarpRows * kStageDepthBytes;
  constexpr int kSlabs = kWidth / kMlpSlab;
  constexpr int kSlots = smaller(kSlabs, kMlpStoreSlots);
  const int warp = ptx::warp_index();
  const int first_row = tile_row + warp * kWarpRows;
  std::byte* slots =
      ptx::dynamic_shared_memory() + MlpLayout(kWidth).store_slots + warp * kMlpStoreSlots * kSlotBytes;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    float* own = sums + slab * kMlpSlab / 2;
    uint32_t pairs[2][kSlabPairs];
    load_pairs(params.b2, slab * kMlpSlab, params.outputs, pairs[0]);
    add_pairs<kDtype>(own, 0, pairs[0]);
    add_pairs<kDtype>(own, 1, pairs[0]);
    if (params.residual != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + ptx::lane_index() / 4 + 8 * half;
        load_pairs(params.residual + row * params.residual_row_pairs, slab * kMlpSlab,
                   row < params.rows ? params.outputs : 0, pairs[half]);
      }
      add_pairs<kDtype>(own, 0, pairs[0]);
      add_pairs<kDtype>(own, 1, pairs[1]);
    }

    std::byte* slot = slots + slab % kSlots * kSlotBytes;
    if (ptx::elect_one()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kSlots - 1>());
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kMlpSlab / 16; ++step) {
      uint32_t fragment[4];
      round_fragment<kDtype>(own + 8 * step, fragment);
      ptx::store_matrices(ptx::shared_address(slot) + (fragment_offset() ^ step << 5), fragment);
    }
    fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      if (first_row < params.rows && slab * kMlpSlab < params.outputs)
        ptx::tma_store(params.out_map, {slab * kMlpSlab, first_row}, slot);
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }
}

}  // namespace ridgeline::gpu
