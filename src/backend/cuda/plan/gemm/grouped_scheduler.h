// The tile scheduler of the grouped GEMM. It hands tiles to persistent thread blocks, from indices in device
// memory. Kernels and host tests run this same code.
#pragma once

#include "backend/cuda/plan/gemm/scheduler.h"
#include "problem/gemm/groups.h"

namespace ridgeline {

// Rows before `first` and from `end` on are in no group.
struct GroupedRows {
  int first;
  int end;
};

// Each block finds its own tiles, so there is no table to prepare and no limit to the groups. A whole warp
// does it, a segment to a lane: one thread would need microseconds to pass a hundred empty groups.
//
// `Warp` has kLanes, lane(), and these, which all lanes call together:
//   read(value, lane)   that lane's value
//   earlier(value, n)   that of the lane n before this one, or this one's if there is none
//   count(flag)         how many lanes' flags are set
//   next_with(flag)     the first later lane whose flag is set, or kLanes
class GroupedScheduler {
 public:
  GroupedScheduler() = default;

  // `grid.m` counts the rows of the whole GEMM. A cluster's tiles are all in one group, and work items span
  // all of K.
  GroupedScheduler(const Groups& groups, const TileGrid& grid, ClusterShape cluster, int band_height,
                   int large_rows)
      : groups_(groups),
        grid_(grid),
        cluster_(cluster),
        segments_(static_cast<int>(groups.segment_count(grid.m))),
        columns_(ceil_div(grid.n, grid.tile_columns * cluster.columns)),
        band_height_(band_height),
        large_rows_(large_rows),
        cluster_height_(grid.tile_rows * cluster.rows),
        band_steps_(band_height * columns_),
        alignment_(groups.layout == GroupLayout::kAlignedEnds ? static_cast<int>(groups.alignment) : 1) {}

  RL_HOST_DEVICE const Groups& groups() const { return groups_; }
  RL_HOST_DEVICE const TileGrid& grid() const { return grid_; }

  // The raw index words that a lane loads first. With no more segments than lanes, it loads nothing else.
  struct Reading {
    Indices::Words value;
    Indices::Words size_or_head;  // No layout needs both.
  };
  RL_HOST_DEVICE Reading read(int lane) const {
    const int index = smaller(lane, segments_ - 1);
    return {groups_.indices.latest(groups_.place_of_entry(index)),
            groups_.layout == GroupLayout::kStarts ? groups_.sizes.latest(index) : groups_.indices.latest(0)};
  }

  // A Reading, decoded and clamped.
  struct Opening {
    GroupEntry<int> entry;
    int first_row = 0;
  };
  RL_HOST_DEVICE Opening open(const Reading& reading) const {
    const Indices& indices = groups_.indices;
    return {groups_.entry_from(indices.value_of(reading.value), groups_.sizes.value_of(reading.size_or_head),
                               grid_.m),
            groups_.first_row(indices.value_of(reading.size_or_head), grid_.m)};
  }
  RL_HOST_DEVICE int segments() const { return segments_; }

  // Steps are numbered through the groups, and within each as a DenseScheduler does. Calls visit(work) in all
  // lanes for `step`, step + stride, ..., until it returns false. If any group has more than
  // `large_rows`, half of the blocks start halfway through their steps and wrap round. Large groups, which
  // keep the tensor cores busy, then run beside small ones, which keep the memory busy.
  template <class Warp, class Visit>
  RL_HOST_DEVICE GroupedRows for_each_work_item(const Warp& warp, Opening opening, int step, int stride,
                                                ClusterPosition position, Visit&& visit) const {
    // The blocks that may start halfway first walk past all steps, to count them.
    int begin = large_rows_ == kMostSteps || 2 * step < stride ? step : kMostSteps;
    int limit = kMostSteps;
    while (true) {
      const Walk walked = walk(warp, opening, {begin, limit, stride}, position, visit);
      if (begin == step || walked.stopped) return {opening.first_row, walked.end_row};
      if (begin == kMostSteps) {
        begin = step + (walked.has_large_group ? (walked.steps + stride - 1) / (2 * stride) * stride : 0);
      } else {
        limit = begin;
        begin = step;
      }
    }
  }

  // No count of rows or steps may reach this, so that the sum of two fits an int.
  static constexpr int kMostSteps = (1 << 30) - 1;

 private:
  using Rows = SegmentOf<int>;

  struct Steps {
    int next;
    int limit;
    int stride;
  };
  struct Walk {
    bool stopped;
    bool has_large_group;
    int steps;
    int end_row;
  };

  template <class Warp, class Visit>
  RL_HOST_DEVICE Walk walk(const Warp& warp, Opening opening, Steps steps, ClusterPosition position,
                           Visit& visit) const {
    GroupEntry<int> entry = opening.entry;
    GroupCursor<int> cursor{opening.first_row};
    bool large = false;
    for (int first = 0, passed = 0;; entry = entry_at(first + warp.lane())) {
      const Rows own = segment_of_lane(warp, first, entry, cursor);
      large |= own.rows > large_rows_;
      const int end = passed + running_sum(warp, cluster_rows(own) * columns_, kMostSteps);
      passed = warp.read(end, Warp::kLanes - 1);
      for (; steps.next < smaller(passed, steps.limit); steps.next += steps.stride) {
        const int owner = warp.count(end <= steps.next);
        const Rows rows{warp.read(own.group, owner), warp.read(own.first_row, owner),
                        warp.read(own.rows, owner), warp.read(own.scale_shift, owner)};
        if (!visit(
                work_at(rows, steps.next - warp.read(end, owner) + cluster_rows(rows) * columns_, position)))
          return {true, false, 0, 0};
      }
      first += Warp::kLanes;
      if (first >= segments_) return {false, warp.count(large) > 0, passed, cursor.row};
    }
  }

  // Lanes past the last segment repeat it.
  RL_HOST_DEVICE GroupEntry<int> entry_at(int index) const {
    return groups_.entry_at(smaller(index, segments_ - 1), grid_.m);
  }

  RL_HOST_DEVICE int aligned(int row) const {
    return smaller(alignment_.divide(row + alignment_.divisor() - 1).quotient * alignment_.divisor(),
                   grid_.m);
  }

  RL_HOST_DEVICE int cluster_rows(const Rows& segment) const {
    return cluster_height_.divide(segment.rows + cluster_height_.divisor() - 1).quotient;
  }

  // An inclusive prefix sum over the warp's lanes, which saturates at `limit`.
  template <class Warp>
  RL_HOST_DEVICE static int running_sum(const Warp& warp, int value, int limit) {
    for (int distance = 1; distance < Warp::kLanes; distance *= 2) {
      const int earlier = warp.earlier(value, distance);
      if (warp.lane() >= distance) value = smaller(value + earlier, limit);
    }
    return value;
  }

  // Returns this lane's segment, and moves the cursor past the last lane's. A segment of no group has no
  // rows.
  template <class Warp>
  RL_HOST_DEVICE Rows segment_of_lane(const Warp& warp, int first, GroupEntry<int> entry,
                                      GroupCursor<int>& cursor) const {
    // The kernel's first load waits for this, so ends that do not decrease take a short cut.
    const int next_start = aligned(entry.value);
    const int before = warp.earlier(next_start, 1);
    const int start = warp.lane() == 0 ? aligned(cursor.row) : before;
    const bool has_ends =
        groups_.layout == GroupLayout::kOffsets || groups_.layout == GroupLayout::kAlignedEnds;
    if (warp.count(next_start < start || !has_ends) == 0) [[likely]] {
      cursor.row = warp.read(next_start, Warp::kLanes - 1);
      return {first + warp.lane(), start, larger(entry.value - start, 0)};
    }
    Rows own = clamp_segments(warp, first, entry, cursor);
    if (groups_.layout == GroupLayout::kRowIds) join_neighbours(warp, own);
    return own;
  }

  // A segment is clamped by the one before it, so lanes take their neighbours' ends until none changes. Each
  // round makes at least one more lane final, and valid indices take two rounds.
  template <class Warp>
  RL_HOST_DEVICE Rows clamp_segments(const Warp& warp, int first, GroupEntry<int> entry,
                                     GroupCursor<int>& cursor) const {
    const int lane = warp.lane();
    const int last_lane = smaller(segments_ - first, Warp::kLanes) - 1;
    const auto scale_limit = static_cast<int>(groups_.padded_scale_rows);
    GroupCursor<int> before = cursor;
    while (true) {
      Rows own{Rows::kNoGroup, 0, 0};
      if (lane <= last_lane) own = groups_.segment_at(first + lane, entry, grid_.m, before);
      int scale_end = 0;
      if (scale_limit > 0) {
        const int taken = smaller(groups_.scale_rows(own), scale_limit);
        scale_end = smaller(cursor.scale_row + running_sum(warp, taken, scale_limit), scale_limit);
      }
      const GroupCursor<int> found{warp.earlier(own.end(), 1), warp.earlier(scale_end, 1)};
      const bool moved =
          lane > 0 && lane <= last_lane && (found.row != before.row || found.scale_row != before.scale_row);
      if (moved) before = found;
      if (warp.count(moved) > 0) continue;
      cursor = {warp.read(own.end(), last_lane), warp.read(scale_end, last_lane)};
      return own;
    }
  }

  // Row ids give short segments. Neighbouring segments of one group are joined, so that tiles can be taller
  // and form bands.
  template <class Warp>
  RL_HOST_DEVICE static void join_neighbours(const Warp& warp, Rows& own) {
    const bool leads = warp.earlier(own.group, 1) != own.group || warp.lane() == 0;
    own.rows = warp.read(own.end(), warp.next_with(leads) - 1) - own.first_row;
    if (!leads || own.group == Rows::kNoGroup) own.rows = 0;
  }

  RL_HOST_DEVICE WorkItem work_at(const Rows& segment, int step, ClusterPosition position) const {
    const auto [band, in_band] = band_steps_.divide(step);
    const auto height =
        static_cast<unsigned>(smaller(band_height_, cluster_rows(segment) - band * band_height_));
    const auto cluster_column = static_cast<int>(in_band / height);
    const int cluster_row = band * band_height_ + static_cast<int>(in_band % height);
    const int row = (cluster_row * cluster_.rows + position.row) * grid_.tile_rows;
    const int column = (cluster_column * cluster_.columns + position.column) * grid_.tile_columns;
    return {.batch_outer = 0,
            .batch_inner = segment.group,
            .row = segment.first_row + row,
            .column = column,
            .valid_rows = smaller(segment.rows - row, grid_.tile_rows),
            .valid_columns = smaller(grid_.n - column, grid_.tile_columns),
            .k_begin = 0,
            .k_end = grid_.k_stages,
            .scale_shift = segment.scale_shift};
  }

  Groups groups_;
  TileGrid grid_{};
  ClusterShape cluster_;
  int segments_ = 0;
  int columns_ = 0;  // Counted in clusters.
  int band_height_ = 1;
  int large_rows_ = kMostSteps;
  FastDivisor cluster_height_;
  FastDivisor band_steps_;
  FastDivisor alignment_;  // Of the rows at which groups start.
};

// How a grouped tile's rows of A are loaded through TMA. A box's height is part of its tensor map, so there
// are maps of several heights, and the lowest that covers the valid rows is used. Rows that follow a group's
// in a box go into accumulators that are never stored.
struct RowBoxes {
  static constexpr int kLevels = 5;
  static constexpr int kLowest = 16;

  int tallest;

  RL_HOST_DEVICE int height(int level) const { return smaller(kLowest << level, tallest); }
  RL_HOST_DEVICE static int level_for(int rows) {
    int level = 0;
    for (int i = 0; i < kLevels - 1; ++i) level += rows > kLowest << i ? 1 : 0;
    return level;
  }
  RL_HOST_DEVICE int levels() const { return level_for(tallest) + 1; }
};

}  // namespace ridgeline
