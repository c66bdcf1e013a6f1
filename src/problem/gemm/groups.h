// The groups of a grouped GEMM: which rows of a are multiplied by which matrix of b. Every back end runs this
// same code.
#pragma once

#include "core/arithmetic.h"
#include "core/indices.h"

namespace ridgeline {

// What `Groups::indices` holds.
enum class GroupLayout : uint8_t {
  kNone,
  kOffsets,      // Where each group starts, and where the last ends.
  kStarts,       // Where each group starts. `sizes` has its number of rows.
  kAlignedEnds,  // Where each group ends. The next starts at a multiple of the alignment.
  kRowIds,       // Each row's group, or -1. Each block of `alignment` rows takes the group of its first.
  kSizes,        // Each group's number of rows, which are the first rows of its own matrix (masked).
};

// Consecutive rows of one group. A back end may count them in 32 bits.
template <class Int>
struct SegmentOf {
  static constexpr Int kNoGroup = -1;

  Int group;
  Int first_row;
  Int rows;
  Int scale_shift = 0;  // What to add to a row's index to get the row of its scales.

  RL_HOST_DEVICE Int end() const { return first_row + rows; }
};
using Segment = SegmentOf<int64_t>;

// Where the segments so far end.
template <class Int>
struct GroupCursor {
  Int row = 0;
  Int scale_row = 0;
};

// What the indices say of one segment, clamped into range.
template <class Int>
struct GroupEntry {
  Int value = 0;
  Int size = 0;
};

struct Groups {
  GroupLayout layout = GroupLayout::kNone;
  // If set, rows in no group are written with the residual or 0, instead of being left as they were. Only for
  // kOffsets.
  bool fills_gaps = false;
  // Whether the indices and the sources are safe to load before the PDL wait: the previous kernel writes
  // neither.
  bool pdl_safe = false;
  int64_t count = 0;
  int64_t alignment = 1;
  Indices indices;
  Indices sizes;
  // If present, row r of the GEMM is gathered from row sources[r] of a. These indices are trusted, since
  // ridgeline wrote them.
  Indices sources;
  // If positive, each row of a is repeated in this many consecutive rows, and `sources` is absent.
  int64_t source_repeats = 0;
  int64_t source_rows = 0;  // The number of rows that a has, if they are gathered in either way.
  // If positive, a's scales have this many rows, and each group's scales are padded to a multiple of the
  // alignment. Only for kStarts.
  int64_t padded_scale_rows = 0;
  // The rows that the caller expects in all groups together, if that is not the GEMM's m. It only guides the
  // plan.
  int64_t expected_rows = 0;

  RL_HOST_DEVICE bool present() const { return layout != GroupLayout::kNone; }
  RL_HOST_DEVICE bool gathers() const { return sources.present() || source_repeats > 0; }
  RL_HOST_DEVICE int64_t source_of(int64_t row) const {
    if (source_repeats > 0) return static_cast<uint32_t>(row) / static_cast<uint32_t>(source_repeats);
    return sources.present() ? sources[row] : row;
  }

  // The number of segments in a GEMM with `m` rows.
  RL_HOST_DEVICE int64_t segment_count(int64_t m) const {
    return layout == GroupLayout::kRowIds ? ceil_div(m, alignment) : count;
  }

  // Visits the non-empty segments, in order. Whatever the indices hold, no two segments share a row and none
  // leaves the arrays: each bound is clamped to lie between the one before it and the end.
  template <class Visit>
  RL_HOST_DEVICE void for_each_segment(int64_t m, Visit&& visit) const {
    GroupCursor<int64_t> cursor{first_row(layout == GroupLayout::kOffsets ? indices[0] : 0, m)};
    // The first and last iterations are the gaps before and after the groups.
    for (int64_t index = -1; index <= segment_count(m); ++index) {
      Segment segment{Segment::kNoGroup, index < 0 ? 0 : cursor.row, index < 0 ? cursor.row : m - cursor.row};
      if (index >= 0 && index < segment_count(m)) {
        segment = segment_at(index, entry_at(index, m), m, cursor);
        cursor = {segment.end(), cursor.scale_row + scale_rows(segment)};
      }
      if (segment.rows > 0 && (segment.group != Segment::kNoGroup || fills_gaps)) visit(segment);
    }
  }

  // The functions from here on are the steps of for_each_segment, for schedulers that take them separately.
  // `head` is indices[0].
  template <class Int>
  RL_HOST_DEVICE Int first_row(int64_t head, Int m) const {
    return layout == GroupLayout::kOffsets ? clamped(head, m) : 0;
  }

  // The position in `indices` of a segment's entry.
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
