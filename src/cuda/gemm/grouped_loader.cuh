// A grouped tile's producers. B comes as in any tile. A's producer is a whole warp, since its rows may have
// to be gathered, which Hopper's TMA cannot do.
#pragma once

#include "cuda/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class GroupedLoader : public TmaLoader<Traits> {
  using Base = TmaLoader<Traits>;

 public:
  static constexpr bool kTakesWarpForA = true;

  RL_DEVICE static int arrivals(const GemmParams& params, bool lanes_arrive = false) {
    return params.gathers ? 1 + kWarpSize : Base::arrivals(params, lanes_arrive);
  }

  template <class Params>
  RL_DEVICE GroupedLoader(const Params& params, bool loads_b, ClusterPosition position, Ring ring)
      : Base(params, loads_b, position, ring), rows_(params.grouped) {}

  template <class Params>
  RL_DEVICE static void prefetch_maps(const Params& params, bool loads_b) {
    if (loads_b) return Base::prefetch_maps(params, true);
    if (params.gathers) return;
#pragma unroll 1
    for (int level = 0; level < params.grouped.boxes.levels(); ++level)
      ptx::prefetch_tensor_map(params.grouped.row_maps[level]);
  }

  RL_DEVICE void load(const WorkItem& work) {
    if (this->loads_b()) return Base::load(work);
    load_with_warp(work, [&](int /*k*/, int /*stage*/, Barrier& full) {
      if (work.gathered) ptx::arrive_after_copied_words(full.word());
    });
  }

  RL_DEVICE static void before_exit() { ptx::wait_for_copied_words(); }

 protected:
  // As TmaLoader's. For gathered rows, `also` must make each lane arrive after its copies.
  template <class Also>
  RL_DEVICE void load_with_warp(const WorkItem& work, Also&& also) {
    if (work.gathered) {
      return this->fill_stages_with_warp(
          work, [&](int k, std::byte* stage, Barrier& /*full*/) { gather(work, k, stage); }, also);
    }
    // Two blocks that share A have a box each.
    const int box_rows = this->feed().box_rows;
    const int first_rows = min(work.valid_rows, box_rows);
    const int second_rows = work.valid_rows - box_rows;
    const auto height = [&](int rows) {
      return rows > 0 ? rows_.boxes.height(RowBoxes::level_for(rows)) : 0;
    };
    typename Base::Box box = this->box_at(work, this->first_box());
    box.map = &rows_.row_maps[RowBoxes::level_for(this->first_box() == 0 ? first_rows : second_rows)];
    this->copy_with_warp(
        work, box, (height(first_rows) + height(second_rows)) * Traits::kASlabs * kStageDepthBytes, also);
  }

 private:
  static constexpr int kUnitBytes = sizeof(uint4);
  static constexpr int kUnitsInRow = kStageDepthBytes / kUnitBytes;
  static constexpr int kOwnRows = 4;  // Whose sources come in one load.
  static constexpr int kRowsAtOnce = kOwnRows * kWarpSize / kUnitsInRow;

  // Eight lanes copy a row's 128 bytes, into the places where TMA's swizzle would put them. Past the end of K
  // they write zeros.
  RL_DEVICE void gather(const WorkItem& work, int k, std::byte* stage) const {
    const int unit = ptx::lane_index() % kUnitsInRow;
    const int first_row = ptx::lane_index() / kUnitsInRow * kOwnRows;
#pragma unroll 1
    for (int slab = 0; slab < Traits::kASlabs; ++slab) {
      const int depth = (k * Traits::kASlabs + slab) * kStageDepthBytes + unit * kUnitBytes;
      const int bytes = min(max(rows_.row_bytes - depth, 0), kUnitBytes);
      const std::byte* column = rows_.first_row + depth;
      uint32_t destination = ptx::shared_address(stage) +
                             (slab * Traits::kRows + first_row) * kStageDepthBytes +
                             (unit ^ (first_row % 8)) * kUnitBytes;
#pragma unroll 2
      for (int row = first_row; row < work.valid_rows;
           row += kRowsAtOnce, destination += kRowsAtOnce * kStageDepthBytes) {
        const uint4 packed = *reinterpret_cast<const uint4*>(work.sources + row);
        const uint32_t sources[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          if (row + i < work.valid_rows) {
            ptx::copy_16_bytes((destination ^ (i * kUnitBytes)) + i * kStageDepthBytes,
                               column + uint64_t{sources[i]} * rows_.pitch, bytes);
          }
        }
      }
    }
    __syncwarp();
  }

  const GroupFeed& rows_;
};

}  // namespace ridgeline::gpu
