// Convolutions whose filters see one channel each. The loops vectorise over the channels.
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

constexpr int kChannels = kWidestPanel;
constexpr int kPixels = 64;
constexpr int kLongestSpan = 3 * kPixels;
constexpr int kTaskLines = 32;
constexpr int kKeptLines = 8;

using Pixel = std::array<float, kChannels>;

// With only the nth filter of each group.
ConvProblem nth_filters(ConvProblem problem, int64_t n) {
  for (Matrix* results : {&problem.out, &problem.epilogue.bias, &problem.epilogue.residual}) {
    if (results->present()) results->data = results->address({}, 0, n);
    results->column_stride *= problem.filters;
  }
  problem.weight.data = problem.weight.address({n, 0}, 0, 0);
  problem.weight.batch_strides.outer *= problem.filters;
  return problem;
}

std::vector<Pixel> weights_by_tap(const ConvProblem& problem, Channels channels) {
  const int64_t along_w = problem.windows.along_w.filter_size;
  std::vector<Pixel> weights(problem.windows.filter_area());
  for (int64_t tap = 0; tap < std::ssize(weights); ++tap) {
    for (int i = 0; i < channels.count; ++i)
      weights[tap][i] = problem.weight.load({channels.first + i, tap / along_w}, tap % along_w, 0);
  }
  return weights;
}

// Lines of the input that have been packed. Each serves several lines of results.
struct alignas(64) KeptLines {
  std::array<std::array<Pixel, kLongestSpan>, kKeptLines> pixels;
  std::array<std::pair<int64_t, int64_t>, kKeptLines> names;  // The image and y.

  void forget() { names.fill({-1, 0}); }

  const float* packed(const Windows& windows, const Line& line, Channels channels) {
    const size_t slot = static_cast<size_t>(line.y) % kKeptLines;
    if (std::exchange(names[slot], {line.image, line.y}) != std::pair(line.image, line.y))
      pack_line(windows, line, channels, pixels[slot][0].data(), kChannels);
    return pixels[slot][0].data();
  }
};

void convolve_line(const ConvProblem& problem, const Line& line, Channels channels, const Pixel* weights,
                   KeptLines& kept, const Microkernel& kernel) {
  const Windows& windows = problem.windows;
  const WindowAxis& along_w = windows.along_w;
  const int64_t span =
      along_w.position(line.pixels - 1, along_w.filter_size - 1) - along_w.position(0, 0) + 1;
  // A line of taps at once if its inputs fit, and otherwise one.
  const int taps = span <= kLongestSpan ? static_cast<int>(along_w.filter_size) : 1;
  alignas(64) std::array<Pixel, kPixels> sums;
  std::fill_n(sums.begin(), line.pixels, Pixel{});
  for (int64_t tap = 0; tap < windows.filter_area(); tap += taps) {
    Line seen = under_tap(windows, line, tap / along_w.filter_size, tap % along_w.filter_size);
    if (span <= kLongestSpan) {
      seen = {seen.image, seen.y, seen.x, static_cast<int>(span)};
    } else {
      kept.forget();
    }
    kernel.slide(line.pixels, taps, kept.packed(windows, seen, channels), along_w.stride / seen.step,
                 along_w.dilation, weights[tap].data(), sums[0].data());
  }
  finish_line(problem, line, channels, sums[0].data(), kChannels);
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
        thread_local const auto kept = std::make_unique<KeptLines>();
        const ConvProblem part = nth_filters(problem, task / line_blocks / channel_blocks);
        const int64_t channel = task / line_blocks % channel_blocks * kChannels;
        const Channels channels{channel,
                                static_cast<int>(std::min<int64_t>(kChannels, windows.groups - channel))};
        const std::vector<Pixel> weights = weights_by_tap(part, channels);
        const int64_t first = task % line_blocks * kTaskLines;
        for (int64_t x = 0; x < windows.along_w.output; x += kPixels) {
          const auto pixels = static_cast<int>(std::min<int64_t>(kPixels, windows.along_w.output - x));
          kept->forget();
          for (int64_t line = first; line < std::min(first + kTaskLines, lines); ++line)
            convolve_line(part, {line / windows.along_h.output, line % windows.along_h.output, x, pixels},
                          channels, weights.data(), *kept, kernel);
        }
      });
}

}  // namespace ridgeline::cpu
