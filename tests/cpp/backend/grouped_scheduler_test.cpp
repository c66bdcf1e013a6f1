// The grouped scheduler, on an emulated warp, against the plain walk over the groups.
#include "backend/cuda/plan/gemm/grouped_scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "emulator/machine.h"

namespace ridgeline {
namespace {

struct Warp {
  static constexpr int kLanes = emulator::kLanes;

  static int lane() { return static_cast<int>(emulator::place().thread.x); }
  static int read(int value, int from) {
    return static_cast<int>(emulator::exchange("read", value).at(from));
  }
  static int earlier(int value, int distance) {
    return read(value, lane() < distance ? lane() : lane() - distance);
  }
  static int count(bool flag) { return std::ranges::count(emulator::exchange("count", flag), 1); }
  static int next_with(bool flag) {
    const emulator::LaneValues& flags = emulator::exchange("next", flag);
    return std::find(flags.begin() + lane() + 1, flags.end(), 1) - flags.begin();
  }
};

// A row of one tile: its group, row, first column and shift to its scales.
using Strip = std::array<int64_t, 4>;

std::vector<Strip> scheduled(const Groups& groups, const TileGrid& grid, ClusterShape cluster,
                             int band_height, int clusters) {
  const GroupedScheduler scheduler(groups, grid, cluster, band_height,
                                   band_height % 2 == 0 ? GroupedScheduler::kMostSteps : 20);
  const DenseScheduler positions(grid, cluster, 1);
  std::vector<Strip> strips;
  const auto note = [&](const WorkItem& work) {
    for (int row = 0; row < work.valid_rows && work.valid_columns > 0 && Warp::lane() == 0; ++row)
      strips.push_back({work.batch_inner, work.row + row, work.column, work.scale_shift});
    return true;
  };
  const auto block = [&] {
    const uint3 index = emulator::place().block;
    scheduler.for_each_work_item(Warp{}, scheduler.open(scheduler.read(Warp::lane())), index.y, clusters,
                                 positions.position_of(index.x), note);
  };
  EXPECT_EQ(emulator::run({dim3(cluster.size(), clusters), Warp::kLanes, 1, 0, block}), "");
  std::ranges::sort(strips);
  return strips;
}

std::vector<Strip> walked(const Groups& groups, const TileGrid& grid) {
  std::vector<Strip> strips;
  groups.for_each_segment(grid.m, [&](const Segment& segment) {
    for (int64_t row = segment.first_row; row < segment.end(); ++row) {
      for (int column = 0; column < grid.n; column += grid.tile_columns)
        strips.push_back({segment.group, row, column, segment.scale_shift});
    }
  });
  std::ranges::sort(strips);
  return strips;
}

Indices indices_in(std::vector<int64_t>& values) {
  return {.data = reinterpret_cast<std::byte*>(values.data()), .column_step = sizeof(int64_t), .wide = true};
}

TEST(GroupedScheduler, CoversEachRowOnceWhateverTheIndices) {
  std::mt19937 random(0);
  const auto sample = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  size_t all_strips = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    TileGrid grid{};
    grid.m = sample(1, 300);
    grid.n = sample(1, 40);
    grid.tile_rows = 8;
    grid.tile_columns = 16;
    grid.k_stages = 1;
    Groups groups{
        .layout = static_cast<GroupLayout>(sample(1, 5)), .count = sample(1, 80), .alignment = sample(1, 9)};
    const bool by_row = groups.layout == GroupLayout::kRowIds;
    if (groups.layout == GroupLayout::kStarts) groups.padded_scale_rows = sample(0, 1) * sample(1, 400);
    if (groups.layout == GroupLayout::kSizes) grid.m = sample(1, 30);

    std::vector<int64_t> indices(by_row ? grid.m : groups.count + 1);
    std::vector<int64_t> sizes(groups.count);
    for (int64_t& index : indices) index = by_row ? sample(-1, 3) : sample(-2, grid.m + 2);
    for (int64_t& size : sizes) size = sample(-1, 20);
    if (sample(0, 2) > 0) std::ranges::sort(indices);
    if (sample(0, 3) == 0) indices[random() % indices.size()] = sample(0, 1) == 0 ? INT64_MIN : INT64_MAX;
    groups.indices = indices_in(indices);
    groups.sizes = indices_in(sizes);

    const ClusterShape cluster{sample(1, 2), sample(1, 2)};
    const std::vector<Strip> expected = walked(groups, grid);
    ASSERT_EQ(scheduled(groups, grid, cluster, sample(1, 4), sample(1, 3)), expected) << trial;
    all_strips += expected.size();
  }
  EXPECT_GT(all_strips, 100000U);
}

TEST(RowBoxes, TheChosenBoxCoversTheRowsAndIsLessThanTwiceAsTall) {
  for (int tallest = 1; tallest <= 256; ++tallest) {
    const RowBoxes boxes{tallest};
    for (int rows = 1; rows <= tallest; ++rows) {
      const int level = RowBoxes::level_for(rows);
      ASSERT_LT(level, boxes.levels());
      ASSERT_GE(boxes.height(level), rows);
      ASSERT_LE(boxes.height(level), std::max(2 * rows - 1, RowBoxes::kLowest));
    }
  }
}

}  // namespace
}  // namespace ridgeline
