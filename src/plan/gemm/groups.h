// Which rows of a grouped product meet which matrix of b. Kernels and the CPU run this same code.
#pragma once

#include "core/arithmetic.h"
#include "core/indices.h"

namespace ridgeline {

// What `Groups::indices` holds.
enum class GroupLayout : uint8_t {
  kNone,
  kOffsets,      // Where each group starts, and where the last ends.
  kStarts,       // Where each group starts. `sizes` has its rows.
  kAlignedEnds,  // Where each group ends. The next starts at a multiple of the alignment.
  kRowIds,       // Each row's group, or -1. Every `alignment` rows go with the first of them.
  kSizes,        // Each group's rows, which are the first of a matrix of its own.
};

// Consecutive rows of one group.
struct Segment {
  static constexpr int64_t kNoGroup = -1;

  int64_t group;
  int64_t first_row;
  int64_t rows;
  int64_t scale_shift = 0;  // From a row to the row of its scales.
};

struct Groups {
  GroupLayout layout = GroupLayout::kNone;
  // Rows in no group get the residual or 0, and are not left as they were. For kOffsets.
  bool fills_gaps = false;
  int64_t count = 0;
  int64_t alignment = 1;
  Indices indices;
  Indices sizes;
  Indices sources;  // If present, the row of a that stands in each row. ridgeline wrote these itself.
  // If positive, a's scales have so many rows, of which each group has the next multiple of the alignment.
  // For kStarts.
  int64_t padded_scale_rows = 0;

  RL_HOST_DEVICE bool present() const { return layout != GroupLayout::kNone; }
  RL_HOST_DEVICE int64_t source_of(int64_t row) const { return sources.present() ? sources[row] : row; }

  // No more can come of a product with `m` rows.
  RL_HOST_DEVICE int64_t most_segments(int64_t m) const {
    return layout == GroupLayout::kRowIds ? ceil_div(m, alignment) : count + 2;
  }

  // Visits those that have rows, in order. Whatever the indices hold, no two share a row and none leaves the
  // arrays: each bound is clamped to lie between the one before it and the end.
  template <class Visit>
  RL_HOST_DEVICE void for_each_segment(int64_t m, Visit&& visit) const {
    Cursor cursor;
    for (int64_t index = 0; index < most_segments(m); ++index) {
      const Segment segment = next(index, m, cursor);
      if (segment.rows > 0 && (segment.group != Segment::kNoGroup || fills_gaps)) visit(segment);
    }
  }

 private:
  struct Cursor {
    int64_t row = 0;
    int64_t scale_row = 0;
  };

  RL_HOST_DEVICE static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    if (value < least) return least;
    return value > most ? most : value;
  }

  RL_HOST_DEVICE Segment next(int64_t index, int64_t m, Cursor& cursor) const {
    Segment segment{Segment::kNoGroup, cursor.row, 0};
    if (layout == GroupLayout::kOffsets) {
      // The first and the last are the gaps.
      if (index > 0 && index <= count) segment.group = index - 1;
      segment.rows = (index <= count ? clamp(indices[index], cursor.row, m) : m) - cursor.row;
    } else if (layout == GroupLayout::kRowIds) {
      if (const int64_t id = indices[cursor.row]; id >= 0 && id < count) segment.group = id;
      segment.rows = clamp(alignment, 0, m - cursor.row);
    } else if (index < count) {
      segment = of_group(index, m, cursor);
    }
    cursor.row = segment.first_row + segment.rows;
    return segment;
  }

  RL_HOST_DEVICE Segment of_group(int64_t group, int64_t m, Cursor& cursor) const {
    if (layout == GroupLayout::kSizes) return {group, 0, clamp(indices[group], 0, m)};
    if (layout == GroupLayout::kAlignedEnds) {
      const int64_t first = clamp(round_up(cursor.row, alignment), 0, m);
      return {group, first, clamp(indices[group], first, m) - first};
    }
    const int64_t first = clamp(indices[group], cursor.row, m);
    Segment segment{group, first, clamp(sizes[group], 0, m - first)};
    if (padded_scale_rows > 0) {
      segment.rows = clamp(padded_scale_rows - cursor.scale_row, 0, segment.rows);
      segment.scale_shift = cursor.scale_row - first;
      cursor.scale_row += round_up(segment.rows, alignment);
    }
    return segment;
  }
};

}  // namespace ridgeline
