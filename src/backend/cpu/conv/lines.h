// Moves lines of pixels between images in any layout and fp32 rows, one for each pixel.
#pragma once

#include "problem/conv/problem.h"

namespace ridgeline::cpu {

inline constexpr int kMaxLinePixels = 512;

// Part of a row of an image: `pixels` pixels from (y, x), `step` apart.
struct Line {
  int64_t image;
  int64_t y;
  int64_t x;
  int pixels;
  int64_t step = 1;
};

// A range of at most kMaxLinePixels channels or filters, numbered through all groups.
struct Channels {
  int64_t first;
  int count;
};

// Returns the input pixels that a line of windows reads at one filter position.
inline Line inputs_at(const Windows& windows, const Line& line, int64_t filter_y, int64_t filter_x) {
  const int64_t height = windows.along_h.filter_size;
  return {windows.along_t.image(line.image, filter_y / height),
          windows.along_h.position(line.y, filter_y % height), windows.along_w.position(line.x, filter_x),
          line.pixels, windows.along_w.stride};
}

// Packs a line of the input, applying its padding and upsampling.
void pack_line(const Windows& windows, const Line& line, Channels channels, float* rows, int64_t stride);

// Applies the epilogue to a line's accumulators, and stores the results.
void finish_line(const ConvProblem& problem, const Line& line, Channels filters, float* rows, int64_t stride);

// Waking a thread costs about as much as a million multiply-adds.
int threads_worth_waking(const ConvProblem& problem, int threads);

}  // namespace ridgeline::cpu
