// Writes a warp's 16-bit results through shared memory and TMA, so that they leave while the next tile is
// being multiplied. A residual arrives the same way, in the slot that its result will leave from. Warps do
// not wait for one another.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/traits.cuh"
#include "cuda/pipeline/barrier.cuh"
#include "cuda/ptx/execution.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/tma.cuh"

namespace ridgeline::gpu {

template <class Traits>
class TmaWriter {
 public:
  RL_DEVICE TmaWriter(const GemmParams& params, const ConsumerWarp& warp, std::byte* slots,
                      Barrier* slot_barriers)
      : params_(params), warp_(warp), slots_(slots), slot_barriers_(slot_barriers) {}

  // During the mainloop: the first pieces into their slots, and the others into L2.
  RL_DEVICE void request_residual(const WorkItem& work) {
    if (!ptx::elect_one()) return;
    wait_for_stores<0>();
    const int count = piece_count(work);
#pragma unroll 1
    for (int piece = 0; piece < count; ++piece) fetch_residual(work, piece, piece < kSlots);
  }

  // `piece` counts the pieces written so far from this tile: those inside the result, row block by row block.
  template <int kFirstColumn>
  RL_DEVICE void write(const WorkItem& work, int row, int piece, typename Traits::BlockSums& sums) {
    constexpr int kWidth =
        Traits::kColumns - kFirstColumn < kPieceColumns ? Traits::kColumns - kFirstColumn : kPieceColumns;
    const bool has_residual = params_.epilogue.residual.present();
    std::byte* slot = slots_ + piece % kSlots * kPieceBytes;
    float* values = &sums[kFirstColumn / 2];

    if (has_residual) {
      slot_barriers_[piece % kSlots].wait((slot_parities_ >> (piece % kSlots)) & 1);
      slot_parities_ ^= 1U << (piece % kSlots);
      add_residual<kWidth>(slot, values);
    } else {
      // Slots restart with each tile, so its first piece waits for all of the last tile's.
      if (piece == 0) {
        wait_for_stores<0>();
      } else if (piece >= kSlots) {
        wait_for_stores<kSlots - 1>();
      }
      __syncwarp();
    }

#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] =
            ptx::round_pair<Traits::kDtype>(values[column / 2 + 2 * i], values[column / 2 + 2 * i + 1]);
      }
      ptx::store_matrices(fragment_address(slot, column), pairs);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();

    if (!ptx::elect_one()) return;
#pragma unroll
    for (int column = 0; column < kWidth; column += kBoxColumns) {
      if (column > 0 && kFirstColumn + column >= work.valid_columns) break;
      ptx::tma_store(
          params_.out_map,
          {work.column + kFirstColumn + column, work.row + row, work.batch_inner, work.batch_outer},
          slot + column / kBoxColumns * kBoxBytes);
    }
    cuda::ptx::cp_async_bulk_commit_group();
    if (has_residual && piece + kSlots < piece_count(work)) {
      wait_for_stores<0>();
      fetch_residual(work, piece + kSlots, true);
    }
  }

  // Shared memory must outlive the stores that read it.
  RL_DEVICE void finish() const { wait_for_stores<0>(); }

 private:
  static constexpr int kSlots = Traits::kStoreSlots;
  static constexpr int kBoxColumns = Traits::kStoreBoxColumns;
  static constexpr int kBoxBytes = kWarpRows * kBoxColumns * 2;

  template <int kStillPending>
  RL_DEVICE static void wait_for_stores() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kStillPending>());
  }

  RL_DEVICE int piece_count(const WorkItem& work) const {
    if (work.valid_rows <= warp_.row || work.valid_columns <= 0) return 0;
    const int row_blocks = min(Traits::kRowBlocks, ceil_div(work.valid_rows - warp_.row, kMmaRows));
    return row_blocks * ceil_div(work.valid_columns, kPieceColumns);
  }

  // This lane's row of the 16x16 fragment at `column`, under the swizzle whose span is one row of a box.
  RL_DEVICE uint32_t fragment_address(const std::byte* slot, int column) const {
    const int row_start = warp_.lane % 16 * kBoxColumns * 2;
    const int chunk = (column % kBoxColumns / 8 + warp_.lane / 16) ^ (row_start / 128 % (kBoxColumns / 8));
    return ptx::shared_address(slot) + column / kBoxColumns * kBoxBytes + row_start + chunk * 16;
  }

  RL_DEVICE void fetch_residual(const WorkItem& work, int piece, bool into_slot) {
    static_assert(Traits::kRowBlocks <= 2);
    const int per_block = ceil_div(work.valid_columns, kPieceColumns);
    const bool second_block = piece >= per_block;
    const int first_column = (second_block ? piece - per_block : piece) * kPieceColumns;
    const int boxes = ceil_div(min(kPieceColumns, work.valid_columns - first_column), kBoxColumns);
    Barrier& arrived = slot_barriers_[piece % kSlots];
    if (into_slot) arrived.arrive_expecting(boxes * kBoxBytes);
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      const ptx::BoxCorner corner{work.column + first_column + box * kBoxColumns,
                                  work.row + warp_.row + (second_block ? kMmaRows : 0),
                                  params_.residual_batch_axes.inner ? work.batch_inner : 0,
                                  params_.residual_batch_axes.outer ? work.batch_outer : 0};
      if (into_slot) {
        ptx::tma_load(slots_ + piece % kSlots * kPieceBytes + box * kBoxBytes, params_.residual_map, corner,
                      arrived.word());
      } else {
        ptx::tma_prefetch(params_.residual_map, corner);
      }
    }
  }

  template <int kWidth>
  RL_DEVICE void add_residual(const std::byte* slot, float* values) const {
    const float scale = params_.epilogue.residual_scale;
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      uint32_t pairs[4];
      ptx::load_matrices(fragment_address(slot, column), pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[column / 2 + 2 * i] += scale * widen(pairs[i] & 0xffffU, Traits::kDtype);
        values[column / 2 + 2 * i + 1] += scale * widen(pairs[i] >> 16, Traits::kDtype);
      }
    }
  }

  const GemmParams& params_;
  const ConsumerWarp& warp_;
  std::byte* slots_;
  Barrier* slot_barriers_;
  uint32_t slot_parities_ = 0;
};

}  // namespace ridgeline::gpu
