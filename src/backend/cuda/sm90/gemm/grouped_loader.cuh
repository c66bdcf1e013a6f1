// The producers of a grouped GEMM. B is loaded as in any tile. A's producer is a whole warp if its rows have
// to be gathered, which Hopper's TMA cannot do.
#pragma once

#include "backend/cuda/sm90/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class GroupedLoader : public TmaLoader<Traits> {
  using Base = TmaLoader<Traits>;

 public:
  static constexpr bool kCanTakeWarp = true;

  RL_DEVICE static int arrivals(const GemmParams& params, bool lanes_arrive = false) {
    return params.gathers ? 1 + kWarpSize : Base::arrivals(params, lanes_arrive);
  }

  template <class Params>
  RL_DEVICE GroupedLoader(const Params& params, bool loads_b, ClusterPosition position, Pipeline pipeline)
      : Base(params, loads_b, position, pipeline), rows_(params.grouped), gathers_(params.gathers) {}

  template <class Params>
  RL_DEVICE static void prefetch_maps(const Params& params, bool loads_b) {
    if (loads_b) return Base::prefetch_maps(params, true);
    if (params.gathers) return;
#pragma unroll 1
    for (int level = 0; level < params.grouped.boxes.levels(); ++level)
      ptx::prefetch_tensor_map(params.grouped.row_maps[level]);
  }

  RL_DEVICE static bool takes_warp_for_a(const GemmParams& params) { return params.gathers; }

  RL_DEVICE void load(const WorkItem& work) {
    const bool b = this->loads_b();
    Base::load(work, b ? this->box_at(work, this->first_box()) : own_box(work),
               b ? this->stage_bytes(work) : box_bytes(work));
  }

  RL_DEVICE void load_a_by_warp(const WorkItem& work) {
    gather_stages(
        work, [](int /*k*/, int /*stage*/, Barrier& full) { ptx::arrive_after_copied_words(full.word()); });
  }

  RL_DEVICE static void before_exit() { ptx::wait_for_copied_words(); }

 protected:
  // Like TmaLoader::load_with_warp. For gathered rows, `also` must make each lane arrive after its copies.
  template <class Also>
  RL_DEVICE void load_with_warp(const WorkItem& work, Also&& also) {
    if (gathers_) return gather_stages(work, also);
    this->copy_with_warp(work, own_box(work), box_bytes(work), also);
  }

 private:
  static constexpr int kUnitBytes = sizeof(uint4);
  static constexpr int kUnitsInRow = kStageKBytes / kUnitBytes;
  static constexpr int kOwnRows = 4;  // A lane's rows, whose source indices come in one load.
  static constexpr int kRowsAtOnce = kOwnRows * kWarpSize / kUnitsInRow;

  static constexpr int kStageBytesInRow = Traits::kAAtoms * kStageKBytes;
  static constexpr int kAAtomBytes = Traits::kRows * kStageKBytes;
  static_assert(kRowsAtOnce == kWarpRows);

  // Two blocks that share A have a box each.
  RL_DEVICE int rows_in_box(const WorkItem& work, int index) const {
    return min(work.valid_rows - index * this->load_params().box_rows, this->load_params().box_rows);
  }

  RL_DEVICE typename Base::Box own_box(const WorkItem& work) const {
    typename Base::Box box = this->box_at(work, this->first_box());
    box.map = &rows_.row_maps[RowBoxes::level_for(rows_in_box(work, this->first_box()))];
    return box;
  }

  // The bytes of both blocks' boxes together.
  RL_DEVICE int box_bytes(const WorkItem& work) const {
    const auto height = [&](int rows) {
      return rows > 0 ? rows_.boxes.height(RowBoxes::level_for(rows)) : 0;
    };
    return (height(rows_in_box(work, 0)) + height(rows_in_box(work, 1))) * kStageBytesInRow;
  }

  template <class Also>
  RL_DEVICE void gather_stages(const WorkItem& work, Also&& also) {
    this->fill_stages_with_warp(
        work, [&](int k, std::byte* stage, Barrier& /*full*/) { gather(work, k, stage); }, also);
  }

  // Eight lanes copy a row's 128 bytes, into the places where TMA's swizzle would put them. A lane arrives
  // when its copies land, without waiting for them, so the proxy fence is left to the consumers.
  RL_DEVICE void gather(const WorkItem& work, int k, std::byte* stage) const {
    const int unit = ptx::lane_index() % kUnitsInRow;
    const int first_row = ptx::lane_index() / kUnitsInRow * kOwnRows;
    const int k_bytes = k * kStageBytesInRow + unit * kUnitBytes;
    const uint32_t destination =
        ptx::shared_address(stage) + first_row * kStageKBytes + (unit ^ (first_row % 8)) * kUnitBytes;
    if (Traits::kRows >= kRowsAtOnce || first_row < Traits::kRows) {
      if ((k + 1) * kStageBytesInRow <= rows_.row_bytes) [[likely]] {
        gather_whole(work, work.sources + first_row, k_bytes, destination);
      } else {
        gather_end(work, work.sources + first_row, k_bytes, destination);
      }
    }
    __syncwarp();
  }

  RL_DEVICE static uint32_t place_of(uint32_t destination, int row, int atom) {
    return (destination ^ (row % kOwnRows * kUnitBytes)) + row * kStageKBytes + atom * kAAtomBytes;
  }

  // One warp must keep up with the tensor cores, so a copy takes little more than two instructions.
  RL_DEVICE void gather_whole(const WorkItem& work, const int* sources, int k_bytes,
                              uint32_t destination) const {
    const std::byte* column = ptx::opaque_copy(rows_.first_row + k_bytes);
    uint4 next = *reinterpret_cast<const uint4*>(sources);
#pragma unroll
    for (int row = 0; row < Traits::kRows; row += kRowsAtOnce) {
      if (row >= work.valid_rows) break;
      const uint32_t own[] = {next.x, next.y, next.z, next.w};
      if (row + kRowsAtOnce < Traits::kRows)
        next = *reinterpret_cast<const uint4*>(sources + row + kRowsAtOnce);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const std::byte* source = column + uint64_t{own[i]} * rows_.pitch;
#pragma unroll
        for (int atom = 0; atom < Traits::kAAtoms; ++atom)
          ptx::copy_16_bytes(place_of(destination, row + i, atom), source + atom * kStageKBytes);
      }
    }
  }

  // Gathers the last stage, and writes zeros past the end of K.
  RL_DEVICE void gather_end(const WorkItem& work, const int* sources, int k_bytes,
                            uint32_t destination) const {
#pragma unroll 1
    for (int row = 0; row < work.valid_rows; row += kRowsAtOnce) {
#pragma unroll 1
      for (int i = row; i < row + kOwnRows; ++i) {
        const std::byte* source = rows_.first_row + k_bytes + uint64_t{rows_.pitch} * sources[i];
#pragma unroll
        for (int atom = 0; atom < Traits::kAAtoms; ++atom) {
          ptx::copy_16_bytes(place_of(destination, i, atom), source + atom * kStageKBytes,
                             min(max(rows_.row_bytes - k_bytes - atom * kStageKBytes, 0), kUnitBytes));
        }
      }
    }
  }

  const GroupLoadParams& rows_;
  const bool& gathers_;
};

}  // namespace ridgeline::gpu
