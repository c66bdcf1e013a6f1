// Convolutions whose filters see one channel each. The loops vectorise over the channels.
#include <algorithm>
#include <array>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/conv/conv.h"
#include "cpu/pack.h"
#include "cpu/thread_pool.h"

namespace ridgeline::cpu {
namespace {

constexpr int kChannels = 32;
constexpr int kPixels = 64;
constexpr int kLongestSpan = 3 * kPixels;
constexpr int kTaskLines = 16;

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
  const int64_t across = problem.windows.across.taps;
  std::vector<Pixel> weights(problem.windows.taps());
  for (int64_t tap = 0; tap < std::ssize(weights); ++tap) {
    for (int i = 0; i < channels.count; ++i)
      weights[tap][i] = problem.weight.load({channels.first + i, tap / across}, tap % across, 0);
  }
  return weights;
}

void add_products(const Pixel* inputs, int64_t step, Pixel weight, int pixels, Pixel* __restrict sums) {
  for (int pixel = 0; pixel < pixels; ++pixel) {
    for (int i = 0; i < kChannels; ++i) sums[pixel][i] += inputs[pixel * step][i] * weight[i];
  }
}

void convolve_line(const ConvProblem& problem, const Line& line, Channels channels, const Pixel* weights,
                   Pixel* inputs) {
  const Windows& windows = problem.windows;
  const WindowAxis& across = windows.across;
  const int64_t span = across.position(line.pixels - 1, across.taps - 1) - across.position(0, 0) + 1;
  std::array<Pixel, kPixels> sums{};
  for (int64_t tap = 0; tap < windows.taps(); ++tap) {
    const int64_t column = tap % across.taps;
    const Line seen = under_tap(windows, line, tap / across.taps, column);
    if (span > kLongestSpan) {
      pack_line(windows, seen, channels, inputs->data(), kChannels);
      add_products(inputs, 1, weights[tap], line.pixels, sums.data());
      continue;
    }
    if (column == 0)
      pack_line(windows, {seen.image, seen.y, seen.x, static_cast<int>(span)}, channels, inputs->data(),
                kChannels);
    add_products(inputs + column * across.dilation, across.stride, weights[tap], line.pixels, sums.data());
  }
  finish_line(problem, line, channels, sums[0].data(), kChannels);
}

}  // namespace

void depthwise_conv(const ConvProblem& whole, int threads) {
  const Windows& windows = whole.windows;
  const int64_t lines = windows.images * windows.down.output;
  const int64_t line_blocks = ceil_div(lines, kTaskLines);
  const int64_t channel_blocks = ceil_div(windows.groups, kChannels);
  parallel_for(whole.filters * channel_blocks * line_blocks, threads_worth_waking(whole, threads),
               [&](int64_t task) {
                 const ConvProblem problem = nth_filters(whole, task / line_blocks / channel_blocks);
                 const int64_t channel = task / line_blocks % channel_blocks * kChannels;
                 const Channels channels{
                     channel, static_cast<int>(std::min<int64_t>(kChannels, windows.groups - channel))};
                 const std::vector<Pixel> weights = weights_by_tap(problem, channels);
                 std::array<Pixel, kLongestSpan> inputs{};
                 const int64_t first = task % line_blocks * kTaskLines;
                 for (int64_t line = first; line < std::min(first + kTaskLines, lines); ++line) {
                   for (int64_t x = 0; x < windows.across.output; x += kPixels) {
                     convolve_line(problem,
                                   {line / windows.down.output, line % windows.down.output, x,
                                    static_cast<int>(std::min<int64_t>(kPixels, windows.across.output - x))},
                                   channels, weights.data(), inputs.data());
                   }
                 }
               });
}

}  // namespace ridgeline::cpu
