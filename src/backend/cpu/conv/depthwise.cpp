// Depthwise convolution, whose filters see one channel each. The loops vectorise over the channels.
#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "backend/cpu/conv/conv.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"

namespace ridgeline::cpu {
namespace {

constexpr int kChannels = kMaxPanelWidth;
constexpr int kPixels = 64;
constexpr int kMaxSpan = 3 * kPixels;
constexpr int kTaskLines = 32;
constexpr int kCachedLines = 8;

using Pixel = std::array<float, kChannels>;

// Returns the problem restricted to the nth filter of each group.
ConvProblem nth_filters(ConvProblem problem, int64_t n) {
  for (Matrix* results : {&problem.out, &problem.epilogue.bias, &problem.epilogue.residual}) {
    if (results->present()) results->data = results->address({}, 0, n);
    results->column_stride *= problem.filters;
  }
  problem.weight.data = problem.weight.address({n, 0}, 0, 0);
  problem.weight.batch_strides.outer *= problem.filters;
  return problem;
}

std::vector<Pixel> weights_by_position(const ConvProblem& problem, Channels channels) {
  const int64_t filter_w = problem.windows.along_w.filter_size;
  std::vector<Pixel> weights(problem.windows.filter_area());
  for (int64_t position = 0; position < std::ssize(weights); ++position) {
    for (int i = 0; i < channels.count; ++i)
      weights[position][i] =
          problem.weight.load({channels.first + i, position / filter_w}, position % filter_w, 0);
  }
  return weights;
}

// A cache of packed input lines, each of which serves several lines of output.
struct alignas(64) LineCache {
  std::array<std::array<Pixel, kMaxSpan>, kCachedLines> pixels;
  std::array<std::pair<int64_t, int64_t>, kCachedLines> tags;  // The image and y of each cached line.

  void clear() { tags.fill({-1, 0}); }

  const float* packed(const Windows& windows, const Line& line, Channels channels) {
    const size_t slot = static_cast<size_t>(line.y) % kCachedLines;
    if (std::exchange(tags[slot], {line.image, line.y}) != std::pair(line.image, line.y))
      pack_line(windows, line, channels, pixels[slot][0].data(), kChannels);
    return pixels[slot][0].data();
  }
};

void convolve_line(const ConvProblem& problem, const Line& line, Channels channels, const Pixel* weights,
                   LineCache& cache, const Microkernel& kernel) {
  const Windows& windows = problem.windows;
  const WindowAxis& along_w = windows.along_w;
  const int64_t span =
      along_w.position(line.pixels - 1, along_w.filter_size - 1) - along_w.position(0, 0) + 1;
  // A whole row of the filter is applied at once if its inputs fit in a cached line, and otherwise one
  // position.
  const int positions = span <= kMaxSpan ? static_cast<int>(along_w.filter_size) : 1;
  alignas(64) std::array<Pixel, kPixels> acc;
  std::fill_n(acc.begin(), line.pixels, Pixel{});
  for (int64_t position = 0; position < windows.filter_area(); position += positions) {
    Line inputs = inputs_at(windows, line, position / along_w.filter_size, position % along_w.filter_size);
    if (span <= kMaxSpan) {
      inputs = {inputs.image, inputs.y, inputs.x, static_cast<int>(span)};
    } else {
      cache.clear();
    }
    kernel.depthwise_row(line.pixels, positions, cache.packed(windows, inputs, channels),
                         along_w.stride / inputs.step, along_w.dilation, weights[position].data(),
                         acc[0].data());
  }
  finish_line(problem, line, channels, acc[0].data(), kChannels);
}

}  // namespace

void depthwise_conv(const ConvProblem& problem, const Microkernel& kernel, int threads) {
  const Windows& windows = problem.windows;
  const int64_t lines = windows.images * windows.along_h.output;
  const int64_t line_blocks = ceil_div(lines, kTaskLines);
  const int64_t channel_blocks = ceil_div(windows.groups, kChannels);
  parallel_for(
      problem.filters * channel_blocks * line_blocks, threads_worth_waking(problem, threads),
      [&](int64_t task) {
        thread_local const auto cache = std::make_unique<LineCache>();
        const ConvProblem part = nth_filters(problem, task / line_blocks / channel_blocks);
        const int64_t channel = task / line_blocks % channel_blocks * kChannels;
        const Channels channels{channel,
                                static_cast<int>(std::min<int64_t>(kChannels, windows.groups - channel))};
        const std::vector<Pixel> weights = weights_by_position(part, channels);
        const int64_t first = task % line_blocks * kTaskLines;
        for (int64_t x = 0; x < windows.along_w.output; x += kPixels) {
          const auto pixels = static_cast<int>(std::min<int64_t>(kPixels, windows.along_w.output - x));
          cache->clear();
          for (int64_t line = first; line < std::min(first + kTaskLines, lines); ++line)
            convolve_line(part, {line / windows.along_h.output, line % windows.along_h.output, x, pixels},
                          channels, weights.data(), *cache, kernel);
        }
      });
}

}  // namespace ridgeline::cpu
