// Takes a consumer warp from its sums to the stored result.
#pragma once

#include "cuda/gemm/epilogue_math.cuh"
#include "cuda/gemm/split_k.cuh"
#include "cuda/gemm/strided_writer.cuh"
#include "cuda/gemm/tma_writer.cuh"

namespace ridgeline::gpu {

template <class Traits>
class TileEpilogue {
 public:
  RL_DEVICE TileEpilogue(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                         std::byte* shared)
      : params_(params),
        warp_(warp),
        position_(position),
        shared_(shared),
        math_(params, warp, shared),
        writer_(params, warp, slots(), barriers()) {}

  // Called by one thread of each consumer warp.
  RL_DEVICE static void initialise_barriers(const GemmParams& params, int warp, std::byte* shared) {
#pragma unroll
    for (int i = 0; i < kBarriersPerWarp; ++i) {
      reinterpret_cast<Barrier*>(shared + params.layout.warp_barriers)[warp * kBarriersPerWarp + i]
          .initialise(1);
    }
  }

  RL_DEVICE static void prefetch_maps(const GemmParams& params) {
    if (!params.tma_store) return;
    ptx::prefetch_tensor_map(params.out_map);
    if (params.epilogue.residual.present()) ptx::prefetch_tensor_map(params.residual_map);
  }

  RL_DEVICE void before_mainloop(const WorkItem& work) { math_.request_bias(work); }

  // How many stages before the mainloop's end during_mainloop is due; 0 for never.
  RL_DEVICE int lead() const { return uses_tma() && params_.epilogue.residual.present() ? kResidualLead : 0; }
  RL_DEVICE void during_mainloop(const WorkItem& work) {
    if constexpr (Traits::kHalfWidth) {
      if (owns_rows()) writer_.request_residual(work);
    }
  }

  RL_DEVICE void after_mainloop(const WorkItem& work, typename Traits::Sums& sums) {
    math_.share_bias();
    if (warp_.row >= work.valid_rows || work.valid_columns <= 0) return;
    if (is_split() && !gather_split_sums<Traits>(params_, warp_, position_, shared_,
                                                 barriers()[Traits::kStoreSlots], sums)) {
      return;
    }
    int pieces_written = 0;
#pragma unroll
    for (int block = 0; block < Traits::kRowBlocks; ++block) {
      const int row = warp_.row + block * kMmaRows;
      if (row >= work.valid_rows) break;
      math_.scale_and_add_bias(work, row, sums[block]);
      finish_pieces<0>(work, row, pieces_written, sums[block]);
    }
    if (!uses_tma()) write_strided<Traits>(params_, warp_, work, slots(), sums);
  }

  RL_DEVICE void before_exit() const { writer_.finish(); }

 private:
  static constexpr int kBarriersPerWarp = Traits::kStoreSlots + 1;
  // In stages: early enough to come from device memory, late enough that the last tile's stores have left.
  static constexpr int kResidualLead = 12;

  RL_DEVICE bool uses_tma() const { return Traits::kHalfWidth && params_.tma_store; }
  RL_DEVICE bool is_split() const { return !Traits::kPingPong && params_.scheduler.cluster().splits > 1; }
  RL_DEVICE bool owns_rows() const {
    return !is_split() || params_.scheduler.splits().divide(warp_.index).remainder == position_.split;
  }
  RL_DEVICE std::byte* slots() const {
    return shared_ + params_.layout.store_slots + warp_.index * Traits::kStoreSlots * kPieceBytes;
  }
  RL_DEVICE Barrier* barriers() const {
    return reinterpret_cast<Barrier*>(shared_ + params_.layout.warp_barriers) +
           warp_.index * kBarriersPerWarp;
  }

  // Piece by piece, so that one piece's store runs under the next one's arithmetic.
  template <int kFirstColumn>
  RL_DEVICE void finish_pieces(const WorkItem& work, int row, int& pieces_written,
                               typename Traits::BlockSums& sums) {
    math_.template activate<kFirstColumn>(sums);
    if constexpr (Traits::kHalfWidth) {
      if (uses_tma()) writer_.template write<kFirstColumn>(work, row, pieces_written++, sums);
    }
    if constexpr (constexpr int kNext = kFirstColumn + kPieceColumns; kNext < Traits::kColumns) {
      if (kNext < work.valid_columns) finish_pieces<kNext>(work, row, pieces_written, sums);
    }
  }

  const GemmParams& params_;
  const ConsumerWarp& warp_;
  const ClusterPosition position_;
  std::byte* shared_;
  EpilogueMath<Traits> math_;
  TmaWriter<Traits> writer_;
};

}  // namespace ridgeline::gpu
