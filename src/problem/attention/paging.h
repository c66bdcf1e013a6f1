// The page table of a paged KV cache.
#pragma once

#include "core/arithmetic.h"
#include "core/indices.h"

namespace ridgeline {

RL_HOST_DEVICE int clamped_index(int64_t value, int high) {
  return static_cast<int>(smaller(larger(value, int64_t{0}), int64_t{high}));
}

// Where a key lies in k and v: the index along their outer batch axis, and the row.
struct KeyPlace {
  int batch;
  int row;
};

// With a page table, the outer batch axis of k and v counts pages.
struct Paging {
  Indices table;  // For each sequence, its pages in order.
  Indices lengths;
  int page_count = 0;
  int page_shift = 0;  // A page has 2^page_shift rows.
  bool in_use = false;

  RL_HOST_DEVICE bool present() const { return in_use; }

  RL_HOST_DEVICE KeyPlace place_of(int table_row, int key) const {
    return {clamped_index(table.at(table_row, key >> page_shift), page_count - 1),
            key & ((1 << page_shift) - 1)};
  }
};

}  // namespace ridgeline
