// The tiles of the convolutions that are not lowered to a GEMM: rectangles of results, and the input patches
// under them.
#pragma once

#include "core/arithmetic.h"
#include "problem/conv/problem.h"

namespace ridgeline {

inline constexpr int kSquareSide = 16;  // Each of eight warps takes two rows of a square.
inline constexpr int kSquareThreads = 256;

struct PixelPlace {
  int image;
  int y;
  int x;
};

// Cuts the results into rectangles, numbered along W, then along H, then through the images.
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

// A depthwise kernel's thread computes a strip: a few consecutive results along H.
inline constexpr int kStripRows = 4;
using Strips = ResultTiles<kStripRows, 1>;

// The vectorised depthwise kernel keeps its filters in shared memory, which limits their area.
inline constexpr int kMaxVectorizedFilterArea = 169;

inline int64_t patch_side(const WindowAxis& axis) {
  return (kSquareSide - 1) * axis.stride + (axis.filter_size - 1) * axis.dilation + 1;
}

// The shared memory of the few-channels kernel, which pads the channels to four. It starts with the filters.
struct FewChannelsLayout {
  static constexpr int kChannels = 4;
  static constexpr int kPixelBytes = 2 * kChannels;
  static constexpr int kPositionsPerMma = 4;  // One mma.sync covers this many filter positions.
  static constexpr int kFilters = 64;         // A block takes this many filters.
  static constexpr int kOffsetBytes = 8;

  int64_t padded_area;
  int64_t patch_pixels;  // One pixel of zeros follows the patch.
  // The rest are byte offsets.
  int64_t patch;
  int64_t offset_table;
  int64_t total;

  // The patch's sides must be under 2^24.
  explicit FewChannelsLayout(const Windows& windows)
      : padded_area(round_up(windows.filter_area(), kPositionsPerMma)),
        patch_pixels(patch_side(windows.along_h) * patch_side(windows.along_w)),
        patch(padded_area * kFilters * kPixelBytes),
        offset_table(patch + (patch_pixels + 1) * kPixelBytes),
        total(offset_table + padded_area * kOffsetBytes) {}
};

}  // namespace ridgeline
