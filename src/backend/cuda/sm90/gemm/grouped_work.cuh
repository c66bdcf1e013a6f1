// The work items of a grouped GEMM, which depend on indices in device memory. One scheduler warp finds them,
// several tiles ahead, and the other roles take them from a pipeline: while the operands keep the memory
// busy, any load takes microseconds.
#pragma once

#include "backend/cuda/common/gemm/gap.cuh"
#include "backend/cuda/common/gemm/scheduling_warp.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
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

  // Called by a whole warp that does nothing else. `reading` was read before the PDL wait, so the previous
  // kernel may not yet have written it. That is rare, so the first item that follows from it is published as
  // a guess. Its loads then run while this warp reads the indices again, and tells the consumers the verdict.
  RL_DEVICE void schedule(GroupedScheduler::Reading reading) {
    enum : uint8_t { kGuessing, kChecking, kPublishing } phase = guesses() ? kGuessing : kPublishing;
    const GroupedScheduler& scheduler = load_params_.scheduler;
    const bool reads_on = scheduler.segments() > kWarpSize;
    const auto pass_on = [&](const WorkItem& work) {
      if (phase == kChecking) {
        phase = kPublishing;
        if (!send_verdict(!is_first_item(work))) return true;
      }
      publish(work, params_.has_sources);
      return phase == kPublishing;
    };
    if (reads_on) ptx::prefetch(later_index());
    GroupedRows rows{};
#pragma unroll 1
    while (true) {
      if (phase != kGuessing && !scheduler.groups().pdl_safe) {
        follow_previous_kernel();
        reading = scheduler.read(ptx::lane_index());
      }
      const uint32_t ahead = reads_on ? read_at<uint32_t>(later_index()) : 0;
      GroupedScheduler::Opening opening = scheduler.open(reading);
      opening.first_row += static_cast<int>(ptx::zero_from(ahead));
      rows = scheduler.for_each_work_item(SchedulingWarp{}, opening, static_cast<int>(blockIdx.y),
                                          static_cast<int>(gridDim.y), position_, pass_on);
      if (phase != kGuessing) break;
      phase = pipeline_.stage() > 0 ? kChecking : kPublishing;
      if (phase == kPublishing) send_verdict(false);
    }
    if (phase == kChecking) send_verdict(true);
    publish({.batch_inner = kEnd, .row = rows.first, .valid_rows = rows.end - rows.first}, false);
    // Even with no work, this kernel must not end before the previous one, so one cluster always does the PDL
    // wait.
    if (blockIdx.y == 0) ptx::wait_for_previous_kernel();
  }

  // Each consumer warp calls this before for_each. If the first item was a wrong guess, its stages are
  // already being filled, and sit_out(work) must drain them.
  template <class SitOut>
  RL_DEVICE void drop_wrong_guess(SitOut&& sit_out) {
    if (!guesses() || !receive_verdict()) return;
    pipeline_.consumer_wait();
    sit_out(WorkItem{.k_begin = first_stage_of(position_.split), .k_end = end_stage()});
    pipeline_.empty(pipeline_.stage()).arrive();
    pipeline_.advance();
    __syncwarp();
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
                          .k_end = end_stage(),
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
  static constexpr int kVerdictBarrier = 1;  // Barrier 0 is __syncthreads.
  static constexpr int kVerdictThreads = (Traits::kConsumerWarps + 1) * kWarpSize;
  static constexpr FastDivisor kStages{kWorkStages};
  static constexpr int kEnd = SegmentOf<int>::kNoGroup;

  RL_DEVICE int first_stage_of(int split) const {
    return Traits::kAllowsSplit ? params_.scheduler.first_stage_of(split) : 0;
  }

  RL_DEVICE int end_stage() const {
    return Traits::kAllowsSplit ? first_stage_of(position_.split + 1)
                                : load_params_.scheduler.grid().k_stages;
  }

  // Blocks that multicast could guess differently, and source indices cannot be trusted before the PDL wait.
  // A swapped tile's consumers cannot sit an item out. With more segments than lanes, the second walk costs
  // more than the guess gains.
  RL_DEVICE bool guesses() const {
    const Groups& groups = load_params_.scheduler.groups();
    return !Traits::kLoadsBToRegisters && !groups.pdl_safe && !groups.sources.present() &&
           params_.scheduler.cluster().tiles() == 1 && load_params_.scheduler.segments() <= kWarpSize;
  }

  // The scheduler's warp tells the consumers, once, whether the guess was wrong. The word follows the
  // barriers.
  RL_DEVICE int& verdict() const { return *reinterpret_cast<int*>(&pipeline_.full(kWorkStages)); }
  RL_DEVICE bool send_verdict(bool wrong) const {
    if (ptx::lane_index() == 0) verdict() = wrong ? 1 : 0;
    __syncwarp();
    ptx::named_barrier_arrive(kVerdictBarrier, kVerdictThreads);
    return wrong;
  }
  RL_DEVICE bool receive_verdict() const {
    ptx::named_barrier_sync(kVerdictBarrier, kVerdictThreads);
    return ptx::keep_uniform(verdict()) != 0;
  }

  RL_DEVICE bool is_first_item(const WorkItem& work) const {
    const auto& first = *reinterpret_cast<const WorkItem*>(pipeline_.first_stage());
    return work.batch_inner == first.batch_inner && work.row == first.row && work.column == first.column &&
           work.valid_rows == first.valid_rows && work.scale_shift == first.scale_shift;
  }

  RL_DEVICE WorkItem& entry() const { return *reinterpret_cast<WorkItem*>(pipeline_.data()); }
  RL_DEVICE int* sources() const { return reinterpret_cast<int*>(pipeline_.data() + kWorkEntryBytes); }

  RL_DEVICE static void follow_previous_kernel() {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
  }

  // The lanes' addresses cover the next few hundred indices, a sector to a lane. They are brought into L2
  // before the PDL wait, and into L1 after it.
  RL_DEVICE const std::byte* later_index() const {
    const Groups& groups = load_params_.scheduler.groups();
    const int index = min(kWarpSize + 8 * ptx::lane_index(), load_params_.scheduler.segments() - 1);
    return groups.indices.address(0, groups.place_of_entry(index));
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
