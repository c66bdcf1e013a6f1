// The im2col and padding copies that bring images and filters into the forms that TMA reads.
#pragma once

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/plan.h"
#include "problem/conv/problem.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// A copy of windows into dense rows, as [window][group][pitch]. Each filter position takes `channel_pitch`
// elements of a row, and all padding becomes zero.
struct Unfolding {
  Windows source{};
  int64_t channel_pitch = 0;
  int64_t pitch = 0;  // The pitch is 0 if there is nothing to copy.
  std::byte* destination = nullptr;

  int64_t elements() const { return source.count() * source.groups * pitch; }
  size_t bytes() const {
    return round_up(static_cast<size_t>(elements() * size_of(source.x.dtype)), kWorkspaceAlignment);
  }
};

inline int64_t stage_channels(const Windows& windows) { return kStageKBytes / size_of(windows.x.dtype); }

// Returns 1x1 windows on the same images, one for each pixel.
Windows pixels_of(Windows windows);

Unfolding unfolding_of(const Windows& source, int64_t channel_pitch, std::byte* destination);

// A convolution's windows, on images that TMA can read in whole stages of channels, with no upsampling left
// to do.
struct ReadableImages {
  Windows windows;
  Unfolding copy;  // The copy that makes those images, unless they are the caller's own.
};
ReadableImages readable_images(const Windows& windows, std::byte* workspace);

}  // namespace ridgeline
