// Attention's TMA producers: one warp each for Q, K and V.
#pragma once

#include "backend/cuda/sm90/attention/swizzle_atoms.cuh"

namespace ridgeline::gpu {

template <class Traits>
class QueryLoader {
 public:
  RL_DEVICE explicit QueryLoader(const AttentionParams& params) : params_(params) {}

  RL_DEVICE void load(const AttentionWork& work) {
    if (Traits::kTakesMask && ptx::keep_uniform(work.continues_tile) != 0) return;
    const BatchIndex& strides = params_.problem.q.batch_strides;
    const auto for_each_box = [&](auto&& visit) {
      for_each_atom<Traits::kHeadDim>(
          params_.maps[kQueryInput], params_.copied_columns[kQueryInput],
          {0, along(strides.inner, work.first_head), work.first_query, along(strides.outer, work.batch)},
          visit);
    };
    // The stage may become free only just before the tile begins, so prefetch Q into L2 meanwhile.
    if (pipeline_.has_lapped() && ptx::elect_one())
      for_each_box([](int /*atom*/, const CUtensorMap& map, ptx::BoxCorner corner) {
        ptx::tma_prefetch(map, corner);
      });
    __syncwarp();
    pipeline_.producer_acquire();
    if (ptx::elect_one()) {
      Barrier& full = pipeline_.full(pipeline_.stage());
      full.arrive_expecting(params_.query_box_rows * params_.copied_columns[kQueryInput] * 2);
      for_each_box([&](int atom, const CUtensorMap& map, ptx::BoxCorner corner) {
        ptx::tma_load(pipeline_.data() + atom * Traits::kQueryAtomBytes, map, corner, full.word());
      });
    }
    __syncwarp();
    pipeline_.advance();
  }

 private:
  const AttentionParams& params_;
  Pipeline pipeline_ = Traits::query_pipeline();
};

// Loads K or V through TMA, a KV block or a page at a time. A box that would include rows other than the
// tile's keys is gathered with cp.async: those rows must become zeros, since a probability of zero would not
// cancel a NaN.
template <class Traits, bool kOfValues>
class KeyLoader {
 public:
  RL_DEVICE explicit KeyLoader(const AttentionParams& params)
      : params_(params), problem_(params.problem), matrix_(kOfValues ? problem_.v : problem_.k) {}

  RL_DEVICE void load(const AttentionWork& work) {
    const auto end = static_cast<int>(ptx::keep_uniform(work.block_end)) * Traits::kKeys;
    const auto head = static_cast<int>(ptx::keep_uniform(along(matrix_.batch_strides.inner, work.kv_head)));
#pragma unroll 1
    for (auto key = static_cast<int>(ptx::keep_uniform(work.block_begin)) * Traits::kKeys; key < end;
         key += Traits::kKeys) {
      if (problem_.ragged()) {
        load_ragged(work, head, key);
      } else {
        pipeline_.producer_acquire();
        if (ptx::elect_one()) {
          pipeline_.full(pipeline_.stage()).arrive_expecting(Traits::kKeys * row_bytes());
          copy_box(params_.copied_columns[kInput],
                   {0, key, head, along(matrix_.batch_strides.outer, work.batch)}, 0);
        }
      }
      __syncwarp();
      pipeline_.advance();
    }
  }

 private:
  static constexpr int kInput = kOfValues ? kValueInput : kKeyInput;
  static constexpr int kColumns = kOfValues ? Traits::kHeadDimV : Traits::kHeadDim;
  static constexpr int kAtoms = ceil_div(kColumns, kAtomColumns);
  static constexpr int kUnitBytes = sizeof(uint4);
  static constexpr int kUnitsInRow = kStageKBytes / kUnitBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kUnitsInRow;
  static constexpr int kBoxesAtOnce = Traits::kWide ? 1 : 4;
  static_assert(Traits::kKeys <= kWarpSize * kFewestKeysInBox, "A lane looks up each box");

  RL_DEVICE int row_bytes() const { return 2 * params_.copied_columns[kInput]; }

  // Issues the TMA loads of one box. One thread calls this.
  RL_DEVICE void copy_box(int columns, ptx::BoxCorner from, int row) const {
    for_each_atom<kColumns>(
        params_.maps[kInput], columns, from, [&](int atom, const CUtensorMap& map, ptx::BoxCorner corner) {
          ptx::tma_load(pipeline_.data() + atom * Traits::kKeyAtomBytes + row * kStageKBytes, map, corner,
                        pipeline_.full(pipeline_.stage()).word(),
                        (Traits::kConsumers == 1 || Traits::kWide) && params_.streams_keys
                            ? ptx::L2Policy::kEvictFirst
                            : ptx::L2Policy::kNone);
        });
  }

  // Loads kCount boxes from `first` on. Lane i holds the `place` of box i.
  template <int kCount>
  RL_DEVICE void copy_boxes(int columns, int head, KeyPlace place, int first) const {
    ptx::BoxCorner corners[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      corners[i] = {0, __shfl_sync(~0U, place.row, first + i), head,
                    __shfl_sync(~0U, place.batch, first + i)};
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) copy_box(columns, corners[i], (first + i) * params_.key_box_rows);
  }

  RL_DEVICE void load_ragged(const AttentionWork& work, int head, int key) const {
    const int box = params_.key_box_rows;
    const int own = key + ptx::lane_index() * box;
    const bool whole =
        box > 0 && max(key, work.key_begin) <= own && own + box <= min(key + Traits::kKeys, work.key_end);
    // The pages are looked up while the stage is still in use.
    KeyPlace place{};
    if (whole) place = problem_.place_of(work.batch, work.table_row, work.first_key + own);
    place.batch = along(matrix_.batch_strides.outer, place.batch);
    const uint32_t boxes = __ballot_sync(~0U, whole);
    const int first_box = boxes == 0 ? 0 : __ffs(static_cast<int>(boxes)) - 1;
    const int end_box = first_box + __popc(boxes);
    const int copied_rows = (end_box - first_box) * box;
    const int columns = params_.copied_columns[kInput];
    pipeline_.producer_acquire();
    int index = first_box;
    // Loaded one by one and at a run-time width, small pages take longer to request than to multiply.
#pragma unroll 1
    for (; columns == kColumns && index + kBoxesAtOnce <= end_box; index += kBoxesAtOnce)
      copy_boxes<kBoxesAtOnce>(kColumns, head, place, index);
#pragma unroll 1
    for (; index < end_box; ++index) copy_boxes<1>(columns, head, place, index);
    __syncwarp();
    if (copied_rows < Traits::kKeys) gather(work, key, first_box * box, copied_rows);
    if (ptx::elect_one()) pipeline_.full(pipeline_.stage()).arrive_expecting(copied_rows * row_bytes());
  }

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

  // Gathers the rows that TMA did not load. Eight lanes copy each row of a swizzle atom, to where TMA's
  // swizzle would put it.
  RL_DEVICE void gather(const AttentionWork& work, int key, int first_copied, int copied_rows) const {
    find_rows(work, key);
    const int unit = ptx::lane_index() % kUnitsInRow;
    const int own_row = ptx::lane_index() / kUnitsInRow;
    const int bytes_left = 2 * (kOfValues ? problem_.head_dim_v : problem_.head_dim) - unit * kUnitBytes;
    const std::byte* const* table = Traits::row_table(kOfValues) + own_row;
    const uint32_t first =
        ptx::shared_address(pipeline_.data()) + own_row * kStageKBytes + (unit ^ own_row) * kUnitBytes;
#pragma unroll 1
    for (int rows = 0; rows < Traits::kKeys; rows += 2 * kRowsAtOnce) {
      if (rows >= first_copied && rows < first_copied + copied_rows) continue;
      const std::byte* sources[] = {table[rows], table[rows + kRowsAtOnce]};
#pragma unroll
      for (int i = 0; i < 2 * kAtoms; ++i) {
        const int row = i / kAtoms * kRowsAtOnce;
        const int atom = i % kAtoms;
        const std::byte* source = sources[i / kAtoms];
        const int bytes = source != nullptr ? min(max(bytes_left - atom * kStageKBytes, 0), kUnitBytes) : 0;
        ptx::copy_16_bytes(
            (first ^ (row * kUnitBytes)) + (rows + row) * kStageKBytes + atom * Traits::kKeyAtomBytes,
            source + unit * kUnitBytes + atom * kStageKBytes, bytes);
      }
    }
    ptx::wait_for_copied_words();
    fence_async_proxy();
    __syncwarp();
  }

  const AttentionParams& params_;
  const AttentionProblem& problem_;
  const Matrix& matrix_;
  Pipeline pipeline_ = kOfValues ? Traits::value_pipeline() : Traits::key_pipeline();
};

}  // namespace ridgeline::gpu
