// Hands the tiles of a grouped product to persistent thread blocks, from indices in device memory. Kernels
// and host tests run this same code.
#pragma once

#include "plan/gemm/groups.h"
#include "plan/gemm/scheduler.h"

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
//   count(flag)         how many lanes' flags are set
//   next_with(flag)     the first later lane whose flag is set, or kLanes
class GroupedScheduler {
 public:
  GroupedScheduler() = default;

  // `grid.m` is the product's. K is never split, and a cluster's tiles are all in one group.
  GroupedScheduler(const Groups& groups, const TileGrid& grid, ClusterShape cluster, int band_height)
      : groups_(groups),
        grid_(grid),
        cluster_(cluster),
        segments_(static_cast<int>(groups.segment_count(grid.m))),
        columns_(ceil_div(grid.n, grid.tile_columns * cluster.columns)),
        band_height_(band_height),
        cluster_height_(grid.tile_rows * cluster.rows),
        band_steps_(band_height * columns_) {}

  RL_HOST_DEVICE const Groups& groups() const { return groups_; }
  RL_HOST_DEVICE const TileGrid& grid() const { return grid_; }

  // Steps are numbered through the groups, and within each as a DenseScheduler does. Calls visit(work) in all
  // lanes for `step`, step + stride, ...
  template <class Warp, class Visit>
  RL_HOST_DEVICE GroupedRows for_each_work_item(const Warp& warp, int step, int stride,
                                                ClusterPosition position, Visit&& visit) const {
    GroupEntry<int> entry = entry_at(warp.lane());
    const int first_row = groups_.first_row(grid_.m);
    GroupCursor<int> cursor{first_row};
    for (int first = 0; first < segments_; first += Warp::kLanes) {
      const GroupEntry<int> next_entry = entry_at(first + Warp::kLanes + warp.lane());
      Rows own = settle(warp, first, entry, cursor);
      if (groups_.layout == GroupLayout::kRowIds) join_neighbours(warp, own);
      const int steps = own.group == Rows::kNoGroup ? 0 : cluster_rows(own) * columns_;
      const int end = running_sum(warp, steps, kMostSteps);
      for (; step < warp.read(end, Warp::kLanes - 1); step += stride) {
        const int owner = warp.count(end <= step);
        const Rows rows{warp.read(own.group, owner), warp.read(own.first_row, owner),
                        warp.read(own.rows, owner), warp.read(own.scale_shift, owner)};
        visit(work_at(rows, step - warp.read(end, owner) + cluster_rows(rows) * columns_, position));
      }
      step -= warp.read(end, Warp::kLanes - 1);
      entry = next_entry;
    }
    return {first_row, cursor.row};
  }

  // No count of rows or steps may reach this, so that the sum of two fits an int.
  static constexpr int kMostSteps = (1 << 30) - 1;

 private:
  using Rows = SegmentOf<int>;

  RL_HOST_DEVICE GroupEntry<int> entry_at(int index) const {
    return index < segments_ ? groups_.entry_at(index, grid_.m) : GroupEntry<int>{};
  }

  RL_HOST_DEVICE int cluster_rows(const Rows& segment) const {
    return cluster_height_.divide(segment.rows + cluster_height_.divisor() - 1).quotient;
  }

  // Over this lane and those before it, up to a limit.
  template <class Warp>
  RL_HOST_DEVICE static int running_sum(const Warp& warp, int value, int limit) {
    for (int distance = 1; distance < Warp::kLanes; distance *= 2) {
      const int earlier = warp.read(value, larger(warp.lane() - distance, 0));
      if (warp.lane() >= distance) value = smaller(value + earlier, limit);
    }
    return value;
  }

  // Returns this lane's segment, and moves the cursor past the last lane's. A segment is clamped by the one
  // before it, so lanes take their neighbours' ends until none changes. Each round settles at least one more
  // lane, and valid indices take two rounds.
  template <class Warp>
  RL_HOST_DEVICE Rows settle(const Warp& warp, int first, GroupEntry<int> entry,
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
      const int previous = larger(lane - 1, 0);
      const GroupCursor<int> found{warp.read(own.end(), previous), warp.read(scale_end, previous)};
      const bool moved =
          lane > 0 && lane <= last_lane && (found.row != before.row || found.scale_row != before.scale_row);
      if (moved) before = found;
      if (warp.count(moved) > 0) continue;
      cursor = {warp.read(own.end(), last_lane), warp.read(scale_end, last_lane)};
      return own;
    }
  }

  // Row ids give short segments. Those of one group become one, so that tiles can be taller and form bands.
  template <class Warp>
  RL_HOST_DEVICE static void join_neighbours(const Warp& warp, Rows& own) {
    const bool leads = warp.read(own.group, larger(warp.lane() - 1, 0)) != own.group || warp.lane() == 0;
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
            .scale_shift = segment.scale_shift,
            .b_is_read_again = segment.rows > cluster_height_.divisor()};
  }

  Groups groups_;
  TileGrid grid_{};
  ClusterShape cluster_;
  int segments_ = 0;
  int columns_ = 0;  // Of clusters.
  int band_height_ = 1;
  FastDivisor cluster_height_;
  FastDivisor band_steps_;
};

// How a grouped tile's rows of A are loaded through TMA. A box's height is part of its tensor map, so there
// are maps of several heights, and the lowest that covers the valid rows is used. What follows a group's rows
// in a box goes into sums that are never stored.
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
