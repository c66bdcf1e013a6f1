// Checks a grouped GEMM's indices, for each of their layouts.
#include "backend/cpu/groups.h"

#include "core/error.h"

namespace ridgeline::cpu {
namespace {

void check_row_ids(const Groups& groups, int64_t m) {
  for (int64_t row = 0; row < m; ++row) {
    const int64_t id = checked_index("ids", groups.indices, row, Segment::kNoGroup, groups.count - 1);
    if (id == Segment::kNoGroup || id == groups.indices[row - row % groups.alignment]) continue;
    fail(Failure::kInvalidValue, "group ", id, " has row ", row, ", but must start at a multiple of ",
         groups.alignment);
  }
}

void check_starts(const Groups& groups, int64_t m) {
  for (int64_t group = 0, end = 0, scale_row = 0; group < groups.count; ++group) {
    const int64_t start = checked_index("starts", groups.indices, group, end, m);
    const int64_t rows = checked_index("sizes", groups.sizes, group, 0, m - start);
    if (groups.padded_scale_rows > 0 && rows > 0 && scale_row + rows > groups.padded_scale_rows) {
      fail(Failure::kInvalidValue, "the scales have ", groups.padded_scale_rows, " rows, but group ", group,
           " needs ", scale_row + rows, " when each is padded to a multiple of ", groups.alignment);
    }
    end = start + rows;
    scale_row += round_up(rows, groups.alignment);
  }
}

}  // namespace

int64_t checked_index(std::string_view name, const Indices& indices, int64_t index, int64_t low,
                      int64_t high) {
  const int64_t value = indices[index];
  if (value >= low && value <= high) return value;
  fail(Failure::kInvalidValue, name, '[', index, "] is ", value, ", but must be from ", low, " to ", high);
}

void check_groups(const Groups& groups, int64_t m) {
  if (groups.layout == GroupLayout::kRowIds) return check_row_ids(groups, m);
  if (groups.layout == GroupLayout::kStarts) return check_starts(groups, m);
  const bool offsets = groups.layout == GroupLayout::kOffsets;
  const bool sizes = groups.layout == GroupLayout::kSizes;
  const std::string_view of_others = sizes ? "sizes" : "ends";
  for (int64_t index = 0, low = 0; index < groups.count + (offsets ? 1 : 0); ++index) {
    const int64_t value = checked_index(offsets ? "offsets" : of_others, groups.indices, index, low, m);
    if (!sizes) low = value;
  }
}

}  // namespace ridgeline::cpu
