// The tiles of the convolutions that are not products: rectangles of results, and the patches of inputs under
// them.
#pragma once

#include "core/arithmetic.h"
#include "problem/conv/problem.h"

namespace ridgeline {

inline constexpr int kSquareSide = 16;  // Each of eight warps takes two of its lines.
inline constexpr int kSquareThreads = 256;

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
      : along_h_(static_cast<int>(ceil_div(windows.along_h.output, kHeight))),
        along_w_(static_cast<int>(ceil_div(windows.along_w.output, kWidth))),
        count_(static_cast<int>(windows.images) * along_h_.divisor() * along_w_.divisor()) {}

  RL_HOST_DEVICE int count() const { return count_; }
  RL_HOST_DEVICE PixelPlace at(int index) const {
    const auto [line, x] = along_w_.divide(index);
    const auto [image, y] = along_h_.divide(line);
    return {image, y * kHeight, x * kWidth};
  }

 private:
  FastDivisor along_h_;
  FastDivisor along_w_;
  int count_ = 0;
};

using Squares = ResultTiles<kSquareSide, kSquareSide>;

// A depthwise kernel's thread makes a strip: a few results, one below the other.
inline constexpr int kStripRows = 4;
using Strips = ResultTiles<kStripRows, 1>;

inline int64_t patch_side(const WindowAxis& axis) {
  return (kSquareSide - 1) * axis.stride + (axis.filter_size - 1) * axis.dilation + 1;
}

// The kernel for up to four channels, which it pads to four. Its shared memory starts with the filters.
struct FewChannelsLayout {
  static constexpr int kChannels = 4;
  static constexpr int kPixelBytes = 2 * kChannels;
  static constexpr int kStepTaps = 4;  // Of one multiplication.
  static constexpr int kFilters = 64;  // Of a block.
  static constexpr int kTapBytes = 8;

  int64_t padded_taps;
  int64_t patch_pixels;  // A pixel of zeros follows them.
  int64_t patch;
  int64_t taps;
  int64_t total;

  // Sides must be under 2^24.
  explicit FewChannelsLayout(const Windows& windows)
      : padded_taps(round_up(windows.filter_area(), kStepTaps)),
        patch_pixels(patch_side(windows.along_h) * patch_side(windows.along_w)),
        patch(padded_taps * kFilters * kPixelBytes),
        taps(patch + (patch_pixels + 1) * kPixelBytes),
        total(taps + padded_taps * kTapBytes) {}
};

}  // namespace ridgeline
