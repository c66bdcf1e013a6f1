// The parameters of shaders/rows.wgsl and shaders/elements.wgsl.
#pragma once

#include <algorithm>
#include <bit>

#include "backend/webgpu/launch/dispatch.h"

namespace ridgeline::webgpu {

// How many threads share so many values, if each should take about `per_thread` of them.
inline int team_size(int64_t values, int per_thread) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(values / per_thread, 1, kThreads))));
}

inline Dispatch& add_sizes(Dispatch& dispatch, const Extents& sizes) {
  return dispatch.integer("inner", sizes[1]).integer("rows", sizes[2]).integer("columns", sizes[3]);
}

// A team's size depends only on the row's length, so a row's bits do not depend on the other rows.
inline void run_rows(Dispatch& dispatch, const Extents& sizes, int columns_per_thread = 16) {
  const int team = team_size(sizes[3], columns_per_thread);
  const int64_t rows = sizes[0] * sizes[1] * sizes[2];
  add_sizes(dispatch, sizes)
      .integer("all_rows", rows)
      .integer("team", team)
      .run(ceil_div(rows, kThreads / team));
}

inline void run_elements(Dispatch& dispatch, const Extents& sizes) {
  add_sizes(dispatch, sizes).run_items(sizes[0] * sizes[1] * sizes[2] * ceil_div(sizes[3], 4));
}

}  // namespace ridgeline::webgpu
