// The tile scheduler's pipeline. One warp finds a block's work items, several ahead, for the other roles.
#pragma once

#include "backend/cuda/common/attention/lanes.cuh"
#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

// An item's blocks, in uniform registers.
template <class Traits>
struct ItemBlocks {
  int begin;
  int end;
  int clear_begin;
  int clear_end;
  int first_of_tile;  // These two are -1 if the tile's first or last block is in another item.
  int last_of_tile;

  RL_DEVICE explicit ItemBlocks(const AttentionWork& work)
      : begin(uniform(work.block_begin)),
        end(uniform(work.block_end)),
        clear_begin(uniform(work.clear_begin)),
        clear_end(uniform(work.clear_end)),
        first_of_tile(Traits::kTakesMask && uniform(int{work.continues_tile}) != 0 ? -1 : begin),
        last_of_tile(Traits::kTakesMask && uniform(int{work.leaves_tile_open}) != 0 ? -1 : end - 1) {}

  RL_DEVICE bool begins_tile() const { return first_of_tile == begin; }
  RL_DEVICE bool ends_tile() const { return last_of_tile == end - 1; }
  RL_DEVICE bool is_clear(int block) const { return block >= clear_begin && block < clear_end; }
  RL_DEVICE static int uniform(int value) { return static_cast<int>(ptx::keep_uniform(value)); }
};

// An item stays in shared memory, and is read there, until each warp has released it. An item with no queries
// marks the end.
class WorkPipeline {
 public:
  RL_DEVICE explicit WorkPipeline(Pipeline pipeline) : pipeline_(pipeline) {}

  // The whole warp must call each function. This one publishes all of the block's items.
  template <bool kTakesMask>
  RL_DEVICE void schedule(const AttentionParams& params) {
    if (params.problem.ragged()) ptx::wait_for_previous_kernel();
    if (kTakesMask && params.mask_rows.rows != nullptr) {
      schedule_runs(params);
    } else if (ptx::elect_one()) {
      schedule_tiles(params, kTakesMask && params.problem.mask.present());
    }
  }

  RL_DEVICE bool wait_for_item() const {
    pipeline_.consumer_wait();
    return ptx::keep_uniform(item().queries) != 0;
  }
  RL_DEVICE const AttentionWork& item() const {
    return *reinterpret_cast<const AttentionWork*>(pipeline_.data());
  }
  RL_DEVICE void skip() { pipeline_.advance(); }
  RL_DEVICE void release() {
    pipeline_.empty(pipeline_.stage()).arrive();
    pipeline_.advance();
  }

 private:
  // One thread calls this.
  RL_DEVICE void schedule_tiles(const AttentionParams& params, bool has_mask) {
#pragma unroll 1
    for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
         step += static_cast<int>(gridDim.x)) {
      params.scheduler.for_each_item(params.problem, step, [&](const AttentionWork& work) {
        fill_stage([&](AttentionWork& item) {
          item = work;
          if (has_mask) item.clear_end = 0;
        });
        pipeline_.advance();
      });
    }
    fill_stage([](AttentionWork& item) { item.queries = 0; });
  }

  RL_DEVICE void schedule_runs(const AttentionParams& params) {
#pragma unroll 1
    for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
         step += static_cast<int>(gridDim.x)) {
      int tiles = 0;
      if (ptx::elect_one())
        params.scheduler.for_each_item(params.problem, step,
                                       [&](const AttentionWork& work) { whole_tile(tiles++) = work; });
      __syncwarp();
      tiles = __reduce_add_sync(~0U, tiles);
      ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) publish_runs(params, whole_tile(tile));
    }
    publish([](AttentionWork& item) { item.queries = 0; });
  }

  // A step's items, for which the scheduler has no registers.
  RL_DEVICE AttentionWork& whole_tile(int index) const {
    return reinterpret_cast<AttentionWork*>(pipeline_.first_stage())[kAttentionWorkStages + index];
  }

  RL_DEVICE static void copy(const AttentionWork& from, AttentionWork& to) {
#pragma unroll 1
    for (size_t i = 0; i < sizeof(AttentionWork) / sizeof(uint4); ++i)
      reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }

  RL_DEVICE static TileMask tile_mask(const AttentionParams& params, const AttentionWork& work) {
    // The rows are first brought into L1 together, since there are no registers to load them together.
    uint32_t touched = 0;
#pragma unroll 4
    for (int row = ptx::lane_index(); row < params.scheduler.rows_of(work); row += kWarpSize) {
      const auto [query, head] = params.scheduler.row_of(work, row);
      touched |= params.mask_rows.of(work.batch, head, work.first_query + query).flags;
    }
    TileMask mask{.shown = ptx::zero_from(touched)};
#pragma unroll 1
    for (int row = ptx::lane_index(); row < params.scheduler.rows_of(work); row += kWarpSize) {
      const auto [query, head] = params.scheduler.row_of(work, row);
      mask.add(params.mask_rows.of(work.batch, head, work.first_query + query),
               work.keys_of(params.problem, query));
    }
    return {or_of_lanes(mask.shown), or_of_lanes(mask.altered), !ptx::any_lane(!mask.has_ranges)};
  }

  // A tile that sees nothing still has one block, which is masked.
  RL_DEVICE void publish_runs(const AttentionParams& params, const AttentionWork& work) {
    const TileMask mask = tile_mask(params, work);
    MaskRuns runs(params.scheduler, work, mask, params.mask_rows.granule_blocks);
    bool continues = false;
#pragma unroll 1
    do {
      const bool is_empty = runs.done();
      const MaskRuns::Run run = is_empty ? MaskRuns::Run{0, 1, 0, 0} : runs.next();
      publish([&](AttentionWork& item) {
        copy(work, item);
        if (is_empty) item.key_end = 0;
        item.block_begin = run.begin;
        item.block_end = run.end;
        item.clear_begin = max(work.clear_begin, run.clear_begin);
        item.clear_end = min(work.clear_end, run.clear_end);
        item.continues_tile = continues;
        item.leaves_tile_open = !runs.done();
        item.mask_has_ranges = mask.has_ranges;
      });
      continues = true;
    } while (!runs.done());
  }

  template <class Write>
  RL_DEVICE void fill_stage(Write&& write) {
    pipeline_.producer_acquire();
    write(*reinterpret_cast<AttentionWork*>(pipeline_.data()));
    pipeline_.full(pipeline_.stage()).arrive();
  }

  template <class Write>
  RL_DEVICE void publish(Write&& write) {
    if (ptx::lane_index() == 0) fill_stage(write);
    __syncwarp();
    pipeline_.advance();
  }

  Pipeline pipeline_;
};

}  // namespace ridgeline::gpu
