// The TMA producer: one thread for each operand keeps the pipeline full.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

// Rows past an operand's edge are not loaded at all, since TMA fills in a row of zeros several times slower
// than it copies one. Whatever the stage holds there goes into accumulators that are never stored.
template <class Traits>
class TmaLoader {
 public:
  // A and B have a thread each: with narrow tiles one thread could not issue copies as fast as they arrive.
  static constexpr int kProducers = 2;
  static constexpr bool kCanTakeWarp = false;

  // The arrivals on a stage's full barrier. With `lanes_arrive`, each lane of A's warp arrives too.
  RL_DEVICE static int arrivals(const GemmParams& /*params*/, bool lanes_arrive = false) {
    return kProducers + (lanes_arrive ? kWarpSize : 0);
  }

  RL_DEVICE TmaLoader(const GemmParams& params, bool loads_b, ClusterPosition position, Pipeline pipeline)
      : pipeline_(pipeline),
        load_params_(params.loads[loads_b]),
        maps_(params.operand_maps[loads_b]),
        loads_b_(loads_b),
        offset_(loads_b ? params.layout.a_bytes : 0) {
    if constexpr (!Traits::kMulticasts) return;
    // Blocks in one row of the cluster share A; those in one column share B.
    const ClusterShape cluster = params.scheduler.cluster();
    sharers_ = loads_b ? cluster.rows : cluster.columns;
    first_box_ = loads_b ? position.row : position.column;
    const int rank_step = loads_b ? 1 : cluster.rows;
    const int first_rank =
        position.split * cluster.tiles() + (loads_b ? position.column * cluster.rows : position.row);
#pragma unroll 1
    for (int i = 0; i < sharers_; ++i) sharer_mask_ |= 1U << (first_rank + i * rank_step);
  }

  RL_DEVICE static void prefetch_maps(const GemmParams& params, bool loads_b) {
    if (params.loads[loads_b].has_whole_boxes) ptx::prefetch_tensor_map(params.operand_maps[loads_b].whole);
    if (params.loads[loads_b].has_edge_box) ptx::prefetch_tensor_map(params.operand_maps[loads_b].edge);
  }

  RL_DEVICE static bool takes_warp_for_a(const GemmParams& /*params*/) { return false; }

  RL_DEVICE void load(const WorkItem& work) { load(work, box_at(work, first_box_), stage_bytes(work)); }

  RL_DEVICE void drain() { pipeline_.drain(); }
  RL_DEVICE static void before_exit() {}

 protected:
  struct Box {
    const CUtensorMap* map;
    bool inside;
    int offset;  // In bytes, within its stage.
    int row;
    int batch_inner;
    int batch_outer;
  };

  RL_DEVICE bool loads_b() const { return loads_b_; }
  RL_DEVICE const TmaLoadParams& load_params() const { return load_params_; }
  RL_DEVICE int first_box() const { return first_box_; }
  RL_DEVICE uint16_t sharer_mask() const { return static_cast<uint16_t>(sharer_mask_); }
  RL_DEVICE Pipeline& pipeline() { return pipeline_; }

  // Loads an operand of one box. The whole warp calls this, and it calls also(k, stage, full) once each stage
  // is free.
  template <class Also>
  RL_DEVICE void load_with_warp(const WorkItem& work, Also&& also) {
    copy_with_warp(work, box_at(work, 0), stage_bytes(work), also);
  }

  // Nearly always a block issues one box a stage, or a gate's two. Those cases have loops with nothing else
  // in them: a narrow tile is bound by this loop, and in a wide one its instructions delay a consumer's.
  RL_DEVICE void load(const WorkItem& work, const Box& first, int bytes) {
    const bool usual = first.inside && !load_params_.resident;
    if (usual && load_params_.boxes == sharers_) {
      if (sharers_ > 1) return stream<true>(work, {first}, bytes);
      return stream<false>(work, {first}, bytes);
    }
    if (usual && gated() && load_params_.boxes == 2)
      return stream<false>(work, {first, box_at(work, 1)}, bytes);
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k, pipeline_.advance()) {
      acquire_stage();
      Barrier& full = pipeline_.full(pipeline_.stage());
      if (load_params_.resident && pipeline_.has_lapped()) {
        full.arrive();
        continue;
      }
      full.arrive_expecting(bytes);
#pragma unroll 1
      for (int index = first_box_; index < load_params_.boxes; index += sharers_) {
        if (const Box box = box_at(work, index); box.inside)
          copy<1>(box, corner_of(box, k), full, sharers_ > 1);
      }
    }
  }

  template <class Also>
  RL_DEVICE void copy_with_warp(const WorkItem& work, const Box& box, int bytes, Also& also) {
    const auto fill = [&](int k, std::byte* /*stage*/, Barrier& full) {
      if (ptx::elect_one()) {
        full.arrive_expecting(bytes);
        copy(box, corner_of(box, k), full, false);
      }
      __syncwarp();
    };
    fill_stages_with_warp(work, fill, also);
  }

  template <class Fill, class Also>
  RL_DEVICE void fill_stages_with_warp(const WorkItem& work, Fill&& fill, Also& also) {
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k, pipeline_.advance()) {
      pipeline_.producer_acquire();
      Barrier& full = pipeline_.full(pipeline_.stage());
      fill(k, pipeline_.data(), full);
      also(k, pipeline_.stage(), full);
    }
  }

  RL_DEVICE Box box_at(const WorkItem& work, int index) const {
    const bool up = index >= load_params_.first_up_box;
    const int row = (up ? index - load_params_.first_up_box : index) * load_params_.box_rows;
    const int outer = gated() ? int{up != load_params_.up_comes_first} : work.batch_outer;
    return {.map = k_major() && row + load_params_.box_rows > valid_rows(work) ? &maps_.edge : &maps_.whole,
            .inside = row < valid_rows(work),
            .offset = offset_ + index * load_params_.box_rows * row_bytes(),
            .row = (loads_b_ ? work.column : work.row) + row,
            .batch_inner = load_params_.batch_axes.inner ? work.batch_inner : 0,
            .batch_outer = load_params_.batch_axes.outer ? outer : 0};
  }

  // Counts the boxes that other blocks send here too.
  RL_DEVICE int stage_bytes(const WorkItem& work) const {
    const int rows = k_major() ? valid_rows(work) : round_up(valid_rows(work), Traits::kMnMajorRows);
    return (gated() ? 2 : 1) * atoms() * rows * row_bytes();
  }

 private:
  // The proxy fence is in the producer because the consumers have less time to spare.
  RL_DEVICE void acquire_stage() const {
    pipeline_.producer_acquire();
    if (Traits::kLoadsBToRegisters && loads_b_ && pipeline_.has_lapped()) fence_async_proxy();
  }

  RL_DEVICE bool k_major() const { return load_params_.major == Major::kK; }
  RL_DEVICE int atoms() const { return loads_b_ ? 1 : Traits::kAAtoms; }
  RL_DEVICE int row_bytes() const { return loads_b_ ? Traits::kBRowBytes : kStageKBytes; }
  RL_DEVICE bool gated() const {
    return Traits::kAllowsGate && load_params_.first_up_box < load_params_.boxes;
  }
  RL_DEVICE int valid_rows(const WorkItem& work) const {
    return max(0, loads_b_ ? work.valid_columns : work.valid_rows);
  }

  RL_DEVICE int stage_k() const { return loads_b_ ? Traits::kBStageK : Traits::kStageK; }
  RL_DEVICE ptx::BoxCorner corner_of(const Box& box, int k) const {
    const int first_k = k * stage_k();
    return {k_major() ? first_k : box.row, k_major() ? box.row : first_k, box.batch_inner, box.batch_outer};
  }

  // The boxes differ only in their matrices and their places in the stage.
  template <bool kMulticasts, int kBoxes>
  RL_DEVICE void stream(const WorkItem& work, const Box (&boxes)[kBoxes], int bytes) {
    ptx::BoxCorner corner = corner_of(boxes[0], work.k_begin);
    const int x_step = k_major() ? stage_k() : 0;
    const int y_step = stage_k() - x_step;
#pragma unroll 1
    for (int left = work.k_end - work.k_begin; left > 0; --left, pipeline_.advance()) {
      acquire_stage();
      Barrier& full = pipeline_.full(pipeline_.stage());
      full.arrive_expecting(bytes);
#pragma unroll
      for (const Box& box : boxes) {
        copy<kBoxes == 1 ? Traits::kAAtoms : 1>(box, {corner.x, corner.y, corner.z, box.batch_outer}, full,
                                                kMulticasts);
      }
      corner.x += x_step;
      corner.y += y_step;
    }
  }

  // An operand that has several swizzle atoms in a stage is K-major, and has one box.
  template <int kMostAtoms = Traits::kAAtoms>
  RL_DEVICE void copy(const Box& box, ptx::BoxCorner corner, Barrier& full, bool multicasts) const {
    const ptx::L2Policy policy = load_params_.streamed ? ptx::L2Policy::kEvictFirst : ptx::L2Policy::kNone;
#pragma unroll 1
    for (int atom = 0; atom < (kMostAtoms == 1 ? 1 : atoms());
         ++atom, corner.x += Traits::kStageK / Traits::kAAtoms) {
      std::byte* destination = pipeline_.data() + box.offset + atom * Traits::kRows * kStageKBytes;
      if (multicasts) {
        ptx::tma_multicast(destination, *box.map, corner, full.word(), policy, sharer_mask());
      } else {
        ptx::tma_load(destination, *box.map, corner, full.word(), policy);
      }
    }
  }

  Pipeline pipeline_;
  const TmaLoadParams load_params_;
  const OperandMaps& maps_;
  const bool loads_b_;
  const int offset_;
  int sharers_ = 1;
  int first_box_ = 0;
  uint32_t sharer_mask_ = 0;
};

}  // namespace ridgeline::gpu
