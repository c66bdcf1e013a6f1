// Copies that bring images and filters into the forms that TMA reads.
#pragma once

#include "backend/cuda/plan/gemm/tile.h"
#include "backend/plan.h"
#include "problem/conv/problem.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// A copy of windows into dense rows, as [window][group][pitch]. All that is not a tap's channel becomes zero.
struct Unfolding {
  Windows source{};
  int64_t tap_pitch = 0;
  int64_t pitch = 0;  // 0 if there is nothing to copy.
  std::byte* destination = nullptr;

  int64_t elements() const { return source.count() * source.groups * pitch; }
  size_t bytes() const {
    return round_up(static_cast<size_t>(elements() * size_of(source.x.dtype)), kWorkspaceAlignment);
  }
};

inline int64_t stage_channels(const Windows& windows) { return kStageKBytes / size_of(windows.x.dtype); }

// One window for each pixel.
Windows pixels_of(Windows windows);

Unfolding unfolding_of(const Windows& source, int64_t tap_pitch, std::byte* destination);

// The same windows, on images that TMA can read in whole stages of channels, with no upsampling left to do.
struct ReadableImages {
  Windows windows;
  Unfolding copy;  // That makes them, unless they are the caller's.
};
ReadableImages readable_images(const Windows& windows, std::byte* workspace);

}  // namespace ridgeline
