// Moves lines of pixels between images in any layout and fp32 rows, one for each pixel.
#pragma once

#include "problem/conv/problem.h"

namespace ridgeline::cpu {

inline constexpr int kLongestLine = 512;

// So many pixels, `step` apart.
struct Line {
  int64_t image;
  int64_t y;
  int64_t x;
  int pixels;
  int64_t step = 1;
};

// Counted through all groups. At most kLongestLine.
struct Channels {
  int64_t first;
  int count;
};

// What a line of windows has under one tap.
inline Line under_tap(const Windows& windows, const Line& line, int64_t along_h, int64_t along_w) {
  return {line.image, windows.along_h.position(line.y, along_h), windows.along_w.position(line.x, along_w),
          line.pixels, windows.along_w.stride};
}

// Of the input, with its padding and upsampling.
void pack_line(const Windows& windows, const Line& line, Channels channels, float* rows, int64_t stride);

// Turns sums into results, and stores them.
void finish_line(const ConvProblem& problem, const Line& line, Channels filters, float* rows, int64_t stride);

// Waking a thread costs about as much as a million multiply-adds.
int threads_worth_waking(const ConvProblem& problem, int threads);

}  // namespace ridgeline::cpu
