// The producers: a warp each for the queries, the keys and the values.
#pragma once

#include "cuda/attention/traits.cuh"
#include "cuda/ptx/tma.cuh"

namespace ridgeline::gpu {

// A tensor map has size 1 along an axis that is broadcast.
RL_DEVICE int along(int64_t stride, int index) { return stride != 0 ? index : 0; }

template <class Traits>
class QueryLoader {
 public:
  RL_DEVICE explicit QueryLoader(const AttentionParams& params) : params_(params) {}

  RL_DEVICE void load(const AttentionWork& work) {
    const BatchIndex& strides = params_.problem.q.batch_strides;
    const auto corner = [&](int slab) {
      return ptx::BoxCorner{slab * kSlabColumns, along(strides.inner, work.first_head), work.first_query,
                            along(strides.outer, work.batch)};
    };
    // The stage may be free only just before the tile begins.
    if (ring_.has_lapped() && ptx::elect_one()) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) ptx::tma_prefetch(params_.query_map, corner(slab));
    }
    __syncwarp();
    ring_.wait_until_empty();
    if (ptx::elect_one()) {
      Barrier& full = ring_.full(ring_.stage());
      full.arrive_expecting(kSlabs * params_.query_box_bytes);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        ptx::tma_load(ring_.data() + slab * Traits::kQuerySlabBytes, params_.query_map, corner(slab),
                      full.word());
    }
    __syncwarp();
    ring_.advance();
  }

 private:
  static constexpr int kSlabs = ceil_div(Traits::kDepth, kSlabColumns);

  const AttentionParams& params_;
  Ring ring_ = Traits::query_ring();
};

// Whole blocks come through TMA. Pages are gathered row by row, and so is a block that has other rows than
// the tile's keys: those must become zeros, since a weight of zero would not silence a NaN.
template <class Traits, bool kOfValues>
class KeyLoader {
 public:
  RL_DEVICE static int arrivals(const AttentionParams& params) {
    return params.problem.ragged() ? kWarpSize : 1;
  }

  RL_DEVICE explicit KeyLoader(const AttentionParams& params)
      : problem_(params.problem),
        matrix_(kOfValues ? problem_.v : problem_.k),
        map_(params.key_maps[kOfValues]) {
    // Values are a block behind the keys. This stage goes with the first keys, into sums that are dropped.
    if constexpr (kOfValues) {
      if (ptx::lane_index() < arrivals(params)) ring_.full(0).arrive();
      ring_.advance();
    }
  }

  RL_DEVICE void load(const AttentionWork& work) {
    const auto end = static_cast<int>(ptx::keep_uniform(work.block_end)) * Traits::kKeys;
#pragma unroll 1
    for (auto key = static_cast<int>(ptx::keep_uniform(work.block_begin)) * Traits::kKeys; key < end;
         key += Traits::kKeys) {
      const bool whole = !problem_.ragged() || (!problem_.paging.present() && work.reaches(key) &&
                                                work.reaches(key + Traits::kKeys - 1));
      if (whole) [[likely]] {
        copy(work, key);
      } else {
        gather(work, key);
      }
      __syncwarp();
      ring_.advance();
    }
  }

 private:
  static constexpr int kColumns = kOfValues ? Traits::kValueDepth : Traits::kDepth;
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kUnitBytes = sizeof(uint4);
  static constexpr int kUnitsInRow = kStageDepthBytes / kUnitBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kUnitsInRow;

  RL_DEVICE void copy(const AttentionWork& work, int key) const {
    ptx::BoxCorner corner{0, work.first_key + key, along(matrix_.batch_strides.inner, work.kv_head),
                          along(matrix_.batch_strides.outer, work.batch)};
    Barrier& full = ring_.full(ring_.stage());
    ring_.wait_until_empty();
    if (ptx::elect_one()) {
      full.arrive_expecting(kSlabs * Traits::kKeySlabBytes);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab, corner.x += kSlabColumns)
        ptx::tma_load(ring_.data() + slab * Traits::kKeySlabBytes, map_, corner, full.word());
    } else if (problem_.ragged()) {
      full.arrive();
    }
  }

  // The pages are looked up while the stage is still in use.
  RL_DEVICE void find_rows(const AttentionWork& work, int first) const {
    const std::byte** table = Traits::row_table(kOfValues);
    const std::byte* head = matrix_.data + work.kv_head * matrix_.batch_strides.inner * 2;
#pragma unroll 1
    for (int row = ptx::lane_index(); row < Traits::kKeys; row += kWarpSize) {
      const std::byte* address = nullptr;
      if (work.reaches(first + row)) {
        const auto place = problem_.place_of(work.batch, work.table_row, work.first_key + first + row);
        address = head + (place.batch * matrix_.batch_strides.outer + place.row * matrix_.row_stride) * 2;
      }
      table[row] = address;
    }
    __syncwarp();
  }

  // Eight lanes copy a row of a slab, into the places where TMA's swizzle would put them.
  RL_DEVICE void gather(const AttentionWork& work, int key) const {
    find_rows(work, key);
    const int unit = ptx::lane_index() % kUnitsInRow;
    const int own_row = ptx::lane_index() / kUnitsInRow;
    const int bytes_left = 2 * (kOfValues ? problem_.value_depth : problem_.depth) - unit * kUnitBytes;
    const std::byte* const* table = Traits::row_table(kOfValues) + own_row;
    const uint32_t first =
        ptx::shared_address(ring_.data()) + own_row * kStageDepthBytes + (unit ^ own_row) * kUnitBytes;
    ring_.wait_until_empty();
#pragma unroll 1
    for (int rows = 0; rows < Traits::kKeys; rows += 2 * kRowsAtOnce) {
      const std::byte* sources[] = {table[rows], table[rows + kRowsAtOnce]};
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int row = i / kSlabs * kRowsAtOnce;
        const int slab = i % kSlabs;
        const std::byte* source = sources[i / kSlabs];
        const int bytes =
            source != nullptr ? min(max(bytes_left - slab * kStageDepthBytes, 0), kUnitBytes) : 0;
        ptx::copy_16_bytes(
            (first ^ (row * kUnitBytes)) + (rows + row) * kStageDepthBytes + slab * Traits::kKeySlabBytes,
            source + unit * kUnitBytes + slab * kStageDepthBytes, bytes);
      }
    }
    ptx::arrive_after_copied_words(ring_.full(ring_.stage()).word());
  }

  const AttentionProblem& problem_;
  const Matrix& matrix_;
  const CUtensorMap& map_;
  Ring ring_ = kOfValues ? Traits::value_ring() : Traits::key_ring();
};

}  // namespace ridgeline::gpu
