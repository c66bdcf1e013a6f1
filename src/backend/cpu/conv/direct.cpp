// A product whose rows are packed straight from the images, blocked as in backend/cpu/gemm.cpp.
#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "backend/cpu/conv/conv.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"

namespace ridgeline::cpu {
namespace {

constexpr int kBlockFilters = 512;
constexpr int kBlockDepth = 256;
constexpr int kPackedStride = kBlockDepth + 16;
constexpr int kSumStride = kBlockFilters + 16;
constexpr int kCopiedValues = 8;
static_assert(kBlockDepth + kCopiedValues <= std::min(kPackedStride, kSumStride));

struct alignas(64) Scratch {
  std::array<float, size_t{kMostDirectWindows} * kPackedStride> windows;
  std::array<float, size_t{kWidestPanel} * kBlockDepth> panel;
  std::array<float, size_t{kMostDirectWindows} * kSumStride> sums;
};

// The channels of one tap that fall in a block of K.
struct Subtile {
  int64_t along_h;
  int64_t along_w;
  Channels channels;
  int offset;
};

template <class Visit>
void for_each_subtile(const Windows& windows, int64_t first_k, int depth, Visit&& visit) {
  for (int offset = 0; offset < depth;) {
    const int64_t tap = (first_k + offset) / windows.channels;
    const int64_t channel = (first_k + offset) % windows.channels;
    const auto count = static_cast<int>(std::min<int64_t>(depth - offset, windows.channels - channel));
    visit(Subtile{
        tap / windows.along_w.filter_size, tap % windows.along_w.filter_size, {channel, count}, offset});
    offset += count;
  }
}

void pack_windows(const Windows& windows, std::span<const Line> lines, int64_t group, const Subtile& subtile,
                  float* rows) {
  for (const Line& line : lines) {
    pack_line(windows, under_tap(windows, line, subtile.along_h, subtile.along_w),
              {group * windows.channels + subtile.channels.first, subtile.channels.count},
              rows + subtile.offset, kPackedStride);
    rows += int64_t{line.pixels} * kPackedStride;
  }
}

// With few channels, a tap at a time would move single values. Here each line of the input is packed once
// for a line of taps, which is then one run of it for each window.
bool packs_runs(const Windows& windows) {
  const WindowAxis& along_w = windows.along_w;
  return windows.channels < kShortRow && windows.depth() <= kBlockDepth && along_w.dilation == 1 &&
         along_w.stride <= along_w.filter_size;
}

void pack_runs(const Windows& windows, std::span<const Line> lines, int64_t group, Scratch& scratch) {
  const WindowAxis& along_w = windows.along_w;
  const Channels channels{group * windows.channels, static_cast<int>(windows.channels)};
  const int64_t run = along_w.filter_size * windows.channels;
  const int64_t step = along_w.stride * windows.channels;
  // The sums have not begun, and have room for the runs of all windows.
  float* inputs = scratch.sums.data();
  float* rows = scratch.windows.data();
  for (const Line& line : lines) {
    for (int64_t along_h = 0; along_h < windows.along_h.filter_size; ++along_h) {
      const Line first = under_tap(windows, line, along_h, 0);
      const auto span = static_cast<int>((line.pixels - 1) * along_w.stride + along_w.filter_size);
      pack_line(windows, {first.image, first.y, first.x, span}, channels, inputs, channels.count);
      // Whole vectors are quicker to copy. What passes a run's end, the next run covers or nothing reads.
      for (int64_t pixel = 0; pixel < line.pixels; ++pixel) {
        for (int64_t i = 0; i < run; i += kCopiedValues)
          std::memcpy(rows + pixel * kPackedStride + along_h * run + i, inputs + pixel * step + i,
                      kCopiedValues * sizeof(float));
      }
    }
    rows += int64_t{line.pixels} * kPackedStride;
  }
}

void pack_filters(const Matrix& weight, Channels filters, const Subtile& subtile, const Microkernel& kernel,
                  float* panel) {
  const Matrix at_tap{weight.address({0, subtile.along_h}, subtile.along_w, 0), weight.dtype,
                      weight.batch_strides.outer, weight.column_stride};
  pack_panel({at_tap}, {{}, filters.first, subtile.channels.first, filters.count, subtile.channels.count},
             kernel, panel + int64_t{subtile.offset} * kernel.columns);
}

std::vector<Line> lines_of(const Windows& windows, int64_t first, int64_t end) {
  std::vector<Line> lines;
  for (; first < end; first += lines.back().pixels) {
    const auto [image, y, x] = windows.place_of(first);
    lines.push_back({image, y, x, static_cast<int>(std::min(end - first, windows.along_w.output - x))});
  }
  return lines;
}

}  // namespace

void convolve_directly(const ConvProblem& problem, std::span<const Line> lines, Channels filters,
                       const Microkernel& kernel) {
  thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  const Windows& windows = problem.windows;
  int64_t rows = 0;
  for (const Line& line : lines) rows += line.pixels;
  float* sums = scratch->sums.data();
  for (int64_t row = 0; row < rows && windows.depth() == 0; ++row)
    std::fill_n(sums + row * kSumStride, round_up(filters.count, kernel.columns), 0.0F);

  for (int64_t first_k = 0; first_k < windows.depth(); first_k += kBlockDepth) {
    const auto depth = static_cast<int>(std::min<int64_t>(kBlockDepth, windows.depth() - first_k));
    const int64_t group = filters.first / problem.filters;
    if (packs_runs(windows)) {
      pack_runs(windows, lines, group, *scratch);
    } else {
      for_each_subtile(windows, first_k, depth, [&](const Subtile& subtile) {
        pack_windows(windows, lines, group, subtile, scratch->windows.data());
      });
    }
    for (int column = 0; column < filters.count; column += kernel.columns) {
      const Channels of_panel{filters.first + column, std::min(kernel.columns, filters.count - column)};
      for_each_subtile(windows, first_k, depth, [&](const Subtile& subtile) {
        pack_filters(problem.weight, of_panel, subtile, kernel, scratch->panel.data());
      });
      for (int64_t row = 0; row < rows; row += kernel.max_rows) {
        kernel.multiply({static_cast<int>(std::min<int64_t>(kernel.max_rows, rows - row)), of_panel.count,
                         depth, &scratch->windows[row * kPackedStride], kPackedStride, scratch->panel.data(),
                         kernel.columns, sums + row * kSumStride + column, kSumStride, first_k == 0});
      }
    }
  }
  for (const Line& line : lines) {
    finish_line(problem, line, filters, sums, kSumStride);
    sums += int64_t{line.pixels} * kSumStride;
  }
}

void direct_conv(const ConvProblem& problem, const Microkernel& kernel, int threads) {
  const Windows& windows = problem.windows;
  threads = threads_worth_waking(problem, threads);
  const int64_t height =
      round_up(ceil_div(windows.count(), ceil_div(windows.count(), kMostDirectWindows)), kernel.max_rows);
  const int64_t row_blocks = ceil_div(windows.count(), height);
  const int64_t wanted = std::max(ceil_div(problem.filters, kBlockFilters),
                                  ceil_div(int64_t{threads}, row_blocks * windows.groups));
  const int64_t width = round_up(ceil_div(problem.filters, wanted), kernel.columns);
  const int64_t column_blocks = ceil_div(problem.filters, width);
  parallel_for(windows.groups * column_blocks * row_blocks, threads, [&](int64_t task) {
    const int64_t first = task % row_blocks * height;
    const int64_t filter = task / row_blocks % column_blocks * width;
    convolve_directly(problem, lines_of(windows, first, std::min(first + height, windows.count())),
                      {task / row_blocks / column_blocks * problem.filters + filter,
                       static_cast<int>(std::min(width, problem.filters - filter))},
                      kernel);
  });
}

}  // namespace ridgeline::cpu
