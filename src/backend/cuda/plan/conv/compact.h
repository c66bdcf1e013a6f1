// Convolution windows whose positions, and whose offsets within an image, fit in 32 bits. With 64 bits, a
// kernel that computes an address for every few values spends most of its instructions on that.
#pragma once

#include <cmath>

#include "problem/conv/problem.h"

namespace ridgeline {

inline constexpr int kCompactLimit = 1 << 30;

struct CompactAxis {
  int input;
  int filter_size;
  int stride;
  int padding;
  int dilation;

  // Whether positions along the axis fit, if tiles reach `overhang` results past the last.
  static bool suits(const WindowAxis& axis, int overhang) {
    return static_cast<double>(axis.input + axis.padding) +
               1.0 * overhang * static_cast<double>(axis.stride) <
           kCompactLimit;
  }
  explicit CompactAxis(const WindowAxis& axis)
      : input(static_cast<int>(axis.input)),
        filter_size(static_cast<int>(axis.filter_size)),
        stride(static_cast<int>(axis.stride)),
        padding(static_cast<int>(axis.padding)),
        dilation(static_cast<int>(axis.dilation)) {}

  RL_HOST_DEVICE int position(int window, int filter_pos) const {
    return window * stride + filter_pos * dilation - padding;
  }
  RL_HOST_DEVICE bool holds(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(input);
  }
};

// A batch of images whose steps are in bytes, and not negative. Offsets wrap round, so those of padding
// pixels can be computed, though not used.
struct CompactImages {
  std::byte* data;
  int64_t image_step;
  uint32_t line_step;
  uint32_t pixel_step;
  uint32_t channel_step;

  static bool suit(const Matrix& images, int64_t height, int64_t width, int64_t channels) {
    const auto span = [](int64_t size, int64_t stride) {
      return static_cast<double>(size) * (stride < 0 ? HUGE_VAL : static_cast<double>(stride));
    };
    return (span(height, images.batch_strides.inner) + span(width, images.row_stride) +
            span(channels, images.column_stride)) *
               size_of(images.dtype) <
           UINT32_MAX;
  }
  explicit CompactImages(const Matrix& images)
      : data(images.data),
        image_step(images.batch_strides.outer * size_of(images.dtype)),
        line_step(static_cast<uint32_t>(images.batch_strides.inner * size_of(images.dtype))),
        pixel_step(static_cast<uint32_t>(images.row_stride * size_of(images.dtype))),
        channel_step(static_cast<uint32_t>(images.column_stride * size_of(images.dtype))) {}

  RL_HOST_DEVICE std::byte* image(int index) const { return data + index * image_step; }
  RL_HOST_DEVICE uint32_t offset(int y, int x, int channel) const {
    return y * line_step + x * pixel_step + channel * channel_step;
  }
};

struct CompactWindows {
  CompactAxis along_h;
  CompactAxis along_w;
  CompactImages x;
  CompactImages weight;
  int channels;  // The number of input channels in a group.

  static bool suit(const ConvProblem& problem, int overhang) {
    const Windows& windows = problem.windows;
    return windows.upsample == 1 && CompactAxis::suits(windows.along_h, overhang) &&
           CompactAxis::suits(windows.along_w, overhang) &&
           CompactImages::suit(windows.x, windows.along_h.input, windows.along_w.input,
                               windows.groups * windows.channels) &&
           CompactImages::suit(problem.weight, windows.along_h.filter_size, windows.along_w.filter_size,
                               windows.channels);
  }
  explicit CompactWindows(const ConvProblem& problem)
      : along_h(problem.windows.along_h),
        along_w(problem.windows.along_w),
        x(problem.windows.x),
        weight(problem.weight),
        channels(static_cast<int>(problem.windows.channels)) {}
};

}  // namespace ridgeline
