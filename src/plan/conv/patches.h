// Kernels whose tile is a square of results, and which keep the patch of inputs under it in shared memory.
#pragma once

#include "core/arithmetic.h"
#include "plan/conv/problem.h"

namespace ridgeline {

inline constexpr int kSquareSide = 16;  // Each of eight warps takes two of its lines.
inline constexpr int kSquareThreads = 256;
inline constexpr int kInterleavedFilters = 32;

// A thread's sums are two neighbouring columns in every eight. With filter f in this column they are a run of
// neighbouring filters, which it can store as a vector. The function is its own inverse.
RL_HOST_DEVICE constexpr int interleaved_filter(int filter) {
  return (filter & ~0x1e) | (filter & 0x18) >> 2 | (filter & 0x06) << 2;
}

struct PixelPlace {
  int image;
  int y;
  int x;
};

// Cuts the results into rectangles, numbered across, then down, then through the images.
template <int kHeight, int kWidth>
class ResultTiles {
 public:
  ResultTiles() = default;
  explicit ResultTiles(const Windows& windows)
      : down_(static_cast<int>(ceil_div(windows.down.output, kHeight))),
        across_(static_cast<int>(ceil_div(windows.across.output, kWidth))),
        count_(static_cast<int>(windows.images) * down_.divisor() * across_.divisor()) {}

  RL_HOST_DEVICE int count() const { return count_; }
  RL_HOST_DEVICE PixelPlace at(int index) const {
    const auto [line, x] = across_.divide(index);
    const auto [image, y] = down_.divide(line);
    return {image, y * kHeight, x * kWidth};
  }

 private:
  FastDivisor down_;
  FastDivisor across_;
  int count_ = 0;
};

using Squares = ResultTiles<kSquareSide, kSquareSide>;

inline int64_t patch_side(const WindowAxis& axis) {
  return (kSquareSide - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

// The kernel for up to four channels, which it pads to four. Its shared memory starts with the filters.
struct FewChannelsLayout {
  static constexpr int kChannels = 4;
  static constexpr int kPixelBytes = 2 * kChannels;
  static constexpr int kStepTaps = 4;  // Of one multiplication.
  static constexpr int kFilters = 64;  // Of a block.

  int64_t steps;
  int64_t patch;
  int64_t tap_offsets;
  int64_t total;

  // Sides must be under 2^24.
  explicit FewChannelsLayout(const Windows& windows)
      : steps(ceil_div(windows.taps(), kStepTaps)),
        patch(steps * kStepTaps * kFilters * kPixelBytes),
        tap_offsets(patch + patch_side(windows.down) * patch_side(windows.across) * kPixelBytes),
        total(tap_offsets + steps * kStepTaps * int64_t{sizeof(int)}) {}
};

}  // namespace ridgeline
