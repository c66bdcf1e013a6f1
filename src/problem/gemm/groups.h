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

// Consecutive rows of one group. The Hopper kernel counts them in 32 bits.
template <class Int>
struct SegmentOf {
  static constexpr Int kNoGroup = -1;

  Int group;
  Int first_row;
  Int rows;
  Int scale_shift = 0;  // From a row to the row of its scales.

  RL_HOST_DEVICE Int end() const { return first_row + rows; }
};
using Segment = SegmentOf<int64_t>;

// Where the segments so far end.
template <class Int>
struct GroupCursor {
  Int row = 0;
  Int scale_row = 0;
};

// What the indices say of one segment, brought into range.
template <class Int>
struct GroupEntry {
  Int value = 0;
  Int size = 0;
};

struct Groups {
  GroupLayout layout = GroupLayout::kNone;
  // Rows in no group get the residual or 0, and are not left as they were. For kOffsets.
  bool fills_gaps = false;
  // The kernel just before this product writes neither the indices nor the sources.
  bool pdl_safe = false;
  int64_t count = 0;
  int64_t alignment = 1;
  Indices indices;
  Indices sizes;
  Indices sources;  // If present, the row of a that stands in each row. ridgeline wrote these itself.
  int64_t source_repeats =
      0;  // If positive, each row of a stands in so many in turn, and there are no `sources`.
  int64_t source_rows = 0;  // That a has, in either case.
  // If positive, a's scales have so many rows, of which each group has the next multiple of the alignment.
  // For kStarts.
  int64_t padded_scale_rows = 0;
  // In all groups together, if the caller expects other than the product's m. It only guides the plan.
  int64_t expected_rows = 0;

  RL_HOST_DEVICE bool present() const { return layout != GroupLayout::kNone; }
  RL_HOST_DEVICE bool gathers() const { return sources.present() || source_repeats > 0; }
  RL_HOST_DEVICE int64_t source_of(int64_t row) const {
    if (source_repeats > 0) return static_cast<uint32_t>(row) / static_cast<uint32_t>(source_repeats);
    return sources.present() ? sources[row] : row;
  }

  // Of a product with `m` rows.
  RL_HOST_DEVICE int64_t segment_count(int64_t m) const {
    return layout == GroupLayout::kRowIds ? ceil_div(m, alignment) : count;
  }

  // Visits those that have rows, in order. Whatever the indices hold, no two share a row and none leaves the
  // arrays: each bound is clamped to lie between the one before it and the end.
  template <class Visit>
  RL_HOST_DEVICE void for_each_segment(int64_t m, Visit&& visit) const {
    GroupCursor<int64_t> cursor{first_row(layout == GroupLayout::kOffsets ? indices[0] : 0, m)};
    // The first and the last are the gaps.
    for (int64_t index = -1; index <= segment_count(m); ++index) {
      Segment segment{Segment::kNoGroup, index < 0 ? 0 : cursor.row, index < 0 ? cursor.row : m - cursor.row};
      if (index >= 0 && index < segment_count(m)) {
        segment = segment_at(index, entry_at(index, m), m, cursor);
        cursor = {segment.end(), cursor.scale_row + scale_rows(segment)};
      }
      if (segment.rows > 0 && (segment.group != Segment::kNoGroup || fills_gaps)) visit(segment);
    }
  }

  // The steps of that walk. `head` is the first of the indices.
  template <class Int>
  RL_HOST_DEVICE Int first_row(int64_t head, Int m) const {
    return layout == GroupLayout::kOffsets ? clamped(head, m) : 0;
  }

  // Among the indices.
  template <class Int>
  RL_HOST_DEVICE Int place_of_entry(Int index) const {
    if (layout == GroupLayout::kRowIds) return index * static_cast<Int>(alignment);
    return index + (layout == GroupLayout::kOffsets ? 1 : 0);
  }

  template <class Int>
  RL_HOST_DEVICE GroupEntry<Int> entry_from(int64_t value, int64_t size, Int m) const {
    if (layout == GroupLayout::kRowIds)
      return {value >= 0 && value < count ? static_cast<Int>(value) : SegmentOf<Int>::kNoGroup};
    return {clamped(value, m), layout == GroupLayout::kStarts ? clamped(size, m) : 0};
  }

  template <class Int>
  RL_HOST_DEVICE GroupEntry<Int> entry_at(Int index, Int m) const {
    return entry_from(indices[place_of_entry(index)], layout == GroupLayout::kStarts ? sizes[index] : 0, m);
  }

  template <class Int>
  RL_HOST_DEVICE SegmentOf<Int> segment_at(Int index, GroupEntry<Int> entry, Int m,
                                           GroupCursor<Int> cursor) const {
    const auto step = static_cast<Int>(alignment);
    if (layout == GroupLayout::kOffsets) return {index, cursor.row, larger(entry.value - cursor.row, Int{0})};
    if (layout == GroupLayout::kRowIds) return {entry.value, index * step, smaller(step, m - index * step)};
    if (layout == GroupLayout::kSizes) return {index, 0, entry.value};
    if (layout == GroupLayout::kAlignedEnds) {
      const Int first = smaller(round_up(cursor.row, step), m);
      return {index, first, larger(entry.value - first, Int{0})};
    }
    const Int first = larger(entry.value, cursor.row);
    const Int rows = smaller(entry.size, m - first);
    if (padded_scale_rows == 0) return {index, first, rows};
    const Int scales_left = larger(static_cast<Int>(padded_scale_rows) - cursor.scale_row, Int{0});
    return {index, first, smaller(rows, scales_left), cursor.scale_row - first};
  }

  template <class Int>
  RL_HOST_DEVICE Int scale_rows(const SegmentOf<Int>& segment) const {
    return padded_scale_rows > 0 ? round_up(segment.rows, static_cast<Int>(alignment)) : 0;
  }

 private:
  template <class Int>
  RL_HOST_DEVICE static Int clamped(int64_t row, Int m) {
    return static_cast<Int>(smaller(larger(row, int64_t{0}), int64_t{m}));
  }
};

template <class Visit>
void for_each_address(Groups& groups, Visit&& visit) {
  auto& [layout, fills_gaps, pdl_safe, count, alignment, indices, sizes, sources, source_repeats, source_rows,
         padded_scale_rows, expected_rows] = groups;
  for (Indices* array : {&indices, &sizes, &sources}) visit(array->data);
}

}  // namespace ridgeline
