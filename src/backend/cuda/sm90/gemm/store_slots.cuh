// A warp's epilogue buffers in shared memory. Each slot holds one subtile of 16-bit values, swizzled as TMA
// boxes. TMA stores results from them while the warp goes on, and loads residuals into them. Warps do not
// wait for one another.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/common/sync/barrier.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/subtiles.cuh"

namespace ridgeline::gpu {

// 16 x 16 values, rounded and paired as stmatrix takes them.
using Fragment = uint32_t[4];

template <class Traits>
class StoreSlots {
 public:
  static constexpr int kCount = Traits::kStoreSlots;
  static constexpr int kBoxColumns = Traits::kStoreBoxColumns;
  static constexpr int kBoxBytes = kWarpRows * kBoxColumns * 2;

  RL_DEVICE StoreSlots(const GemmParams& params, const ConsumerWarp& warp, std::byte* shared)
      : params_(params),
        lane_(warp.lane),
        memory_(shared + params.layout.store_slots + warp.index * kCount * kSubtileBytes) {}

  RL_DEVICE std::byte* box(int slot, int column) const {
    return memory_ + slot * kSubtileBytes + column / kBoxColumns * kBoxBytes;
  }

  RL_DEVICE static void round(const float* values, Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment[i] = ptx::round_pair<Traits::kStoreType>(values[2 * i], values[2 * i + 1]);
  }
  RL_DEVICE void write(int slot, int column, const Fragment& fragment) const {
    ptx::store_matrices(fragment_address(slot, column), fragment);
  }
  RL_DEVICE void read(int slot, int column, Fragment& fragment) const {
    ptx::load_matrices(fragment_address(slot, column), fragment);
  }

  // A box would overwrite the next group's rows, so the warp itself stores a subtile that a group ends in,
  // and `send` leaves it out. The whole warp calls this before send_group.
  RL_DEVICE void store_group_end(int slot, const WorkItem& work, const SubtilePlace& place) const {
    if (!place.inside() || !ends_group(place)) return;
    constexpr int kUnitsInRow = kSubtileColumns / kUnitColumns;
    const int column = lane_ % kUnitsInRow * kUnitColumns;
    __syncwarp();
#pragma unroll 1
    for (int row = lane_ / kUnitsInRow; row < place.rows && column < place.columns;
         row += kWarpSize / kUnitsInRow) {
      write_at(params_.out.address(work.batch(), place.row + row, place.column + column),
               ptx::load_16_bytes(unit_address(slot, row, column, 0)));
    }
    __syncwarp();
  }

  // Runs `send` in one lane, once TMA can see what the warp wrote. Its stores form one bulk group.
  template <class Send>
  RL_DEVICE static void send_group(Send&& send) {
    fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      send();
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  RL_DEVICE void send(int slot, const WorkItem& work, const SubtilePlace& place) const {
#pragma unroll
    for (int column = 0; column < Subtiles<Traits>::kWidth; column += kBoxColumns) {
      if (place.rows <= 0 || column >= place.columns || ends_group(place)) break;
      ptx::tma_store(params_.out_map, {place.column + column, place.row, matrix_of(work), work.batch_outer},
                     box(slot, column));
    }
  }

  // Sends the slots from this one on, kWideStoreColumns in all, with one TMA store.
  RL_DEVICE void send_wide(int slot, const WorkItem& work, const SubtilePlace& place) const {
    if (!place.inside() || ends_group(place)) return;
    ptx::tma_store_run(params_.out_map,
                       {place.column / kBoxColumns, place.row, matrix_of(work), work.batch_outer},
                       box(slot, 0), params_.streams_out ? ptx::L2Policy::kEvictFirst : ptx::L2Policy::kNone);
  }
  RL_DEVICE bool sends_wide() const { return Traits::kWideStoreColumns > 0 && params_.wide_stores; }

  // Waits until at most this many bulk groups are still reading their slots.
  template <int kStillPending>
  RL_DEVICE static void wait_for_stores() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kStillPending>());
    __syncwarp();
  }

 private:
  static constexpr int kUnitColumns = 8;  // The columns in a unit of 16 bytes.

  RL_DEVICE static bool ends_group(const SubtilePlace& place) {
    return Traits::kGrouped && place.rows < kWarpRows;
  }
  // Most layouts have all groups in one matrix.
  RL_DEVICE int matrix_of(const WorkItem& work) const {
    return Traits::kGrouped && params_.out.batch_strides.inner == 0 ? 0 : work.batch_inner;
  }

  // The address of the unit that is `later` units after the one at `column`, under the swizzle whose span is
  // one row of a box.
  RL_DEVICE uint32_t unit_address(int slot, int row, int column, int later) const {
    const int row_start = row * kBoxColumns * 2;
    const int unit =
        (column % kBoxColumns / kUnitColumns + later) ^ (row_start / 128 % (kBoxColumns / kUnitColumns));
    return ptx::shared_address(box(slot, column)) + row_start + unit * 16;
  }
  // This lane's row of the fragment at `column`.
  RL_DEVICE uint32_t fragment_address(int slot, int column) const {
    return unit_address(slot, lane_ % 16, column, lane_ / 16);
  }

  const GemmParams& params_;
  const int lane_;
  std::byte* memory_;
};

}  // namespace ridgeline::gpu
