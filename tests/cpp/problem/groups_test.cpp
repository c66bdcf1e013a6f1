// Tests that a grouped GEMM's segments stay in bounds, whatever its indices hold.
#include "problem/gemm/groups.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <vector>

namespace ridgeline {
namespace {

Indices indices_in(std::vector<int64_t>& values) {
  return {.data = reinterpret_cast<std::byte*>(values.data()), .column_step = sizeof(int64_t), .wide = true};
}

TEST(Groups, SegmentsStayInsideAndApartWhateverTheIndices) {
  std::mt19937 random(0);
  const auto sample = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto sample_indices = [&](int64_t count) {
    std::vector<int64_t> values(count);
    for (int64_t& value : values) {
      const int64_t extreme =
          sample(0, 1) == 0 ? std::numeric_limits<int64_t>::min() : std::numeric_limits<int64_t>::max();
      value = sample(0, 9) == 0 ? extreme : sample(-2, 20);
    }
    return values;
  };
  int64_t all_rows = 0;
  for (int trial = 0; trial < 50000; ++trial) {
    const int64_t m = sample(1, 18);
    Groups groups{
        .layout = static_cast<GroupLayout>(sample(1, 5)), .count = sample(0, 6), .alignment = sample(1, 5)};
    groups.fills_gaps = groups.layout == GroupLayout::kOffsets;
    if (groups.layout == GroupLayout::kStarts) groups.padded_scale_rows = sample(0, 20);
    auto indices = sample_indices(
        groups.layout == GroupLayout::kRowIds ? m : groups.count + (groups.fills_gaps ? 1 : 0));
    auto sizes = sample_indices(groups.count);
    groups.indices = indices_in(indices);
    groups.sizes = indices_in(sizes);

    int64_t end = 0;
    int64_t rows = 0;
    groups.for_each_segment(m, [&](const Segment& segment) {
      if (groups.layout == GroupLayout::kSizes) end = 0;
      ASSERT_TRUE(segment.group >= (groups.fills_gaps ? -1 : 0) && segment.group < groups.count);
      ASSERT_TRUE(segment.first_row >= end && segment.rows > 0);
      end = segment.first_row + segment.rows;
      ASSERT_LE(end, m);
      ASSERT_GE(segment.first_row + segment.scale_shift, 0);
      ASSERT_LE(end + segment.scale_shift, groups.padded_scale_rows > 0 ? groups.padded_scale_rows : m);
      rows += segment.rows;
    });
    ASSERT_TRUE(!groups.fills_gaps || rows == m);
    all_rows += rows;
  }
  EXPECT_GT(all_rows, 100000);
}

}  // namespace
}  // namespace ridgeline
