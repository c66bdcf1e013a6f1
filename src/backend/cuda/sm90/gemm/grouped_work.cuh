// The work items of a grouped GEMM, which depend on indices in device memory. One scheduler warp finds them,
// several tiles ahead, and the other roles take them from a pipeline: while the operands keep the memory
// busy, any load takes microseconds.
#pragma once

#include "backend/cuda/common/gemm/gap.cuh"
#include "backend/cuda/common/gemm/scheduling_warp.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

// An entry of the pipeline is a WorkItem, and then any source indices of its rows. The last entry has no
// group, and its rows span those of all groups.
template <class Traits>
class GroupedWork {
 public:
  template <class Base>
  RL_DEVICE GroupedWork(const WithGroups<Base>& params, ClusterPosition position, std::byte* shared)
      : params_(params),
        load_params_(params.grouped),
        position_(position),
        pipeline_(shared + params.layout.work_entries, load_params_.entry_bytes,
                  reinterpret_cast<Barrier*>(shared + params.layout.work_barriers), kStages) {}

  // Called by one thread of each consumer warp. `readers` is how many threads call for_each.
  RL_DEVICE void initialise_barriers(int warp, int readers) {
    pipeline_.initialise(warp, Traits::kConsumerWarps, kWarpSize, readers);
  }

  // Called by a whole warp that does nothing else. `early` was read before the PDL wait, so the previous
  // kernel may not yet have written it. That is rare, so the first item is computed from it while the indices
  // are read again. If they turn out to have changed, the walk starts again.
  RL_DEVICE void schedule(const GroupedScheduler::Reading& early) {
    const GroupedScheduler& scheduler = load_params_.scheduler;
    const bool pdl_safe = scheduler.groups().pdl_safe;
    const bool reads_on = scheduler.segments() > kWarpSize;
    bool guesses = kHasRegistersToGuess && !pdl_safe && !reads_on;
    GroupedScheduler::Opening opening = scheduler.open(early);
    GroupedScheduler::Reading latest = early;
    if (!pdl_safe) {
      follow_previous_kernel();
      latest = scheduler.read(ptx::lane_index());
    }
    if (!guesses) {
      const uint32_t ahead = reads_on ? touch_later_indices() : 0;
      opening = scheduler.open(latest);
      opening.first_row += static_cast<int>(ptx::zero_from(ahead));
    }

    GroupedRows rows{};
    bool right = false;
    const auto confirm = [&] {
      const GroupedScheduler::Opening guess = opening;
      opening = scheduler.open(first_used_here(latest));
      guesses = false;
      right = SchedulingWarp::count(!opening.same_as(guess)) == 0;
    };
    const auto pass_on = [&](const WorkItem& work) {
      if (guesses) confirm();
      if (right) publish(work, params_.has_sources);
      return right;
    };
#pragma unroll 1
    while (!right) {
      right = true;
      rows = scheduler.for_each_work_item(SchedulingWarp{}, opening, static_cast<int>(blockIdx.y),
                                          static_cast<int>(gridDim.y), position_, pass_on);
      if (guesses) confirm();
    }
    publish({.batch_inner = kEnd, .row = rows.first, .valid_rows = rows.end - rows.first}, false);
    // Even with no work, this kernel must not end before the previous one, so one cluster always does the PDL
    // wait.
    if (blockIdx.y == 0) ptx::wait_for_previous_kernel();
  }

  // Calls visit(work, false): which item is the last shows only after it.
  template <bool kWholeWarp, class Visit>
  RL_DEVICE void for_each(Visit&& visit) {
    // Lets ptxas see that the loop does not diverge, so that a mainloop keeps its uniform registers.
    const auto shared_by_lanes = [](int value) {
      return kWholeWarp ? static_cast<int>(ptx::keep_uniform(value)) : value;
    };
#pragma unroll 1
    for (;; pipeline_.advance()) {
      pipeline_.consumer_wait();
      // The whole entry is loaded before the first branch.
      const WorkItem found = entry();
      const WorkItem work{.batch_outer = 0,
                          .batch_inner = shared_by_lanes(found.batch_inner),
                          .row = shared_by_lanes(found.row),
                          .column = shared_by_lanes(found.column),
                          .valid_rows = shared_by_lanes(found.valid_rows),
                          .valid_columns = shared_by_lanes(found.valid_columns),
                          .k_begin = first_stage_of(position_.split),
                          .k_end = Traits::kAllowsSplit ? first_stage_of(position_.split + 1)
                                                        : load_params_.scheduler.grid().k_stages,
                          .scale_shift = found.scale_shift,
                          .gathered = params_.has_sources,
                          .sources = sources()};
      if (work.batch_inner == kEnd) return;
      visit(work, false);
      pipeline_.empty(pipeline_.stage()).arrive();
      if constexpr (kWholeWarp) __syncwarp();
    }
  }

  // The item being visited, read anew where a mainloop has no registers to keep it in.
  RL_DEVICE WorkItem recalled(const WorkItem& work) const {
    if constexpr (!Traits::kShortOfRegisters) return work;
    const WorkItem& found = entry();
    return {.batch_outer = 0,
            .batch_inner = found.batch_inner,
            .row = found.row,
            .column = found.column,
            .valid_rows = found.valid_rows,
            .valid_columns = found.valid_columns,
            .k_begin = work.k_begin,
            .k_end = work.k_end};
  }

  // Called by each consumer warp after for_each, to fill the rows that are in no group.
  RL_DEVICE void finish(const ConsumerWarp& warp) const {
    if (!load_params_.scheduler.groups().fills_gaps) return;
    ptx::wait_for_previous_kernel();
    const TileGrid& grid = load_params_.scheduler.grid();
    const int64_t blocks = int64_t{gridDim.x} * gridDim.y;
    const Share rows{warp.index * blocks + int64_t{blockIdx.y} * gridDim.x + blockIdx.x,
                     Traits::kConsumerWarps * blocks};
    const WorkItem& in_groups = entry();
#pragma unroll 1
    for (int trailing = 0; trailing < 2; ++trailing) {
      fill_gap(params_.out, params_.epilogue, trailing != 0 ? in_groups.row + in_groups.valid_rows : 0,
               trailing != 0 ? grid.m : in_groups.row, grid.n, params_.tma_store, rows,
               {warp.lane, kWarpSize});
    }
  }

 private:
  static_assert(sizeof(WorkItem) == kWorkEntryBytes);
  static constexpr bool kHasRegistersToGuess = !Traits::kMovesRegisters;
  static constexpr FastDivisor kStages{kWorkStages};
  static constexpr int kEnd = SegmentOf<int>::kNoGroup;

  RL_DEVICE int first_stage_of(int split) const {
    return Traits::kAllowsSplit ? params_.scheduler.first_stage_of(split) : 0;
  }

  RL_DEVICE WorkItem& entry() const { return *reinterpret_cast<WorkItem*>(pipeline_.data()); }
  RL_DEVICE int* sources() const { return reinterpret_cast<int*>(pipeline_.data() + kWorkEntryBytes); }

  RL_DEVICE static void follow_previous_kernel() {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
  }

  // Hides a reading from the compiler, which would otherwise start to decode it, and so wait for its loads,
  // ahead of the walk.
  RL_DEVICE static GroupedScheduler::Reading first_used_here(const GroupedScheduler::Reading& reading) {
    const auto kept = [](Indices::Words words) {
      return Indices::Words{static_cast<int>(ptx::keep(words.low)), static_cast<int>(ptx::keep(words.high))};
    };
    return {kept(reading.value), kept(reading.size_or_head)};
  }

  // Prefetches the next few hundred indices into L1, a sector to a lane.
  RL_DEVICE uint32_t touch_later_indices() const {
    const Indices& indices = load_params_.scheduler.groups().indices;
    const int index = min(kWarpSize + 8 * ptx::lane_index(), load_params_.scheduler.segments() - 1);
    return read_at<uint32_t>(indices.data + index * indices.column_step);
  }

  RL_DEVICE void publish(const WorkItem& work, bool has_sources) {
    const int lane = ptx::lane_index();
    pipeline_.producer_acquire();
    if (lane == 0) entry() = work;
    if (has_sources) {
      // The source indices are int32, and cp.async needs no registers to hold them. The last is repeated up
      // to a multiple of sixteen.
      const Indices& all = load_params_.scheduler.groups().sources;
#pragma unroll 1
      for (int row = lane; row < round_up(work.valid_rows, kWarpRows); row += kWarpSize) {
        const int in_whole = work.row + min(row, work.valid_rows - 1);
        if (all.present()) {
          ptx::copy_word(sources() + row, all.data + in_whole * all.column_step);
        } else {
          sources()[row] = load_params_.source_repeats.divide(in_whole).quotient;
        }
      }
      ptx::wait_for_copied_words();
    }
    pipeline_.full(pipeline_.stage()).arrive();
    pipeline_.advance();
    __syncwarp();
  }

  const GemmParams& params_;
  const GroupLoadParams& load_params_;
  const ClusterPosition position_;
  Pipeline pipeline_;
};

}  // namespace ridgeline::gpu
