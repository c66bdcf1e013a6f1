// Direct convolution as an implicit GEMM, whose rows are packed straight from the images. It is blocked as in
// backend/cpu/gemm.cpp.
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
constexpr int kBlockK = 256;
constexpr int kPackedStride = kBlockK + 16;
constexpr int kAccStride = kBlockFilters + 16;
constexpr int kCopiedValues = 8;
static_assert(kBlockK + kCopiedValues <= std::min(kPackedStride, kAccStride));

struct alignas(64) Scratch {
  std::array<float, size_t{kMaxDirectWindows} * kPackedStride> windows;
  std::array<float, size_t{kMaxPanelWidth} * kBlockK> panel;
  std::array<float, size_t{kMaxDirectWindows} * kAccStride> acc;
};

// The channels of one filter position that fall in a block of K.
struct KSlice {
  int64_t filter_y;
  int64_t filter_x;
  Channels channels;
  int offset;
};

template <class Visit>
void for_each_k_slice(const Windows& windows, int64_t first_k, int block_k, Visit&& visit) {
  for (int offset = 0; offset < block_k;) {
    const int64_t position = (first_k + offset) / windows.channels;
    const int64_t channel = (first_k + offset) % windows.channels;
    const auto count = static_cast<int>(std::min<int64_t>(block_k - offset, windows.channels - channel));
    visit(KSlice{position / windows.along_w.filter_size,
                 position % windows.along_w.filter_size,
                 {channel, count},
                 offset});
    offset += count;
  }
}

void pack_windows(const Windows& windows, std::span<const Line> lines, int64_t group, const KSlice& slice,
                  float* rows) {
  for (const Line& line : lines) {
    pack_line(windows, inputs_at(windows, line, slice.filter_y, slice.filter_x),
              {group * windows.channels + slice.channels.first, slice.channels.count}, rows + slice.offset,
              kPackedStride);
    rows += int64_t{line.pixels} * kPackedStride;
  }
}

// With few channels, packing one filter position at a time would move single values. Instead each input line
// is packed once for a whole row of the filter, and each window copies a contiguous part of it.
bool packs_filter_rows(const Windows& windows) {
  const WindowAxis& along_w = windows.along_w;
  return windows.channels < kShortRow && windows.gemm_k() <= kBlockK && along_w.dilation == 1 &&
         along_w.stride <= along_w.filter_size;
}

void pack_filter_rows(const Windows& windows, std::span<const Line> lines, int64_t group, Scratch& scratch) {
  const WindowAxis& along_w = windows.along_w;
  const Channels channels{group * windows.channels, static_cast<int>(windows.channels)};
  const int64_t row_values = along_w.filter_size * windows.channels;
  const int64_t step = along_w.stride * windows.channels;
  // The accumulators are not in use yet, and have room for a filter row's inputs for all windows.
  float* inputs = scratch.acc.data();
  float* rows = scratch.windows.data();
  for (const Line& line : lines) {
    for (int64_t filter_y = 0; filter_y < windows.filter_rows(); ++filter_y) {
      const Line first = inputs_at(windows, line, filter_y, 0);
      const auto span = static_cast<int>((line.pixels - 1) * along_w.stride + along_w.filter_size);
      pack_line(windows, {first.image, first.y, first.x, span}, channels, inputs, channels.count);
      // Whole vectors are quicker to copy. What is written past a filter row's end is either overwritten by
      // the next row or never read.
      for (int64_t pixel = 0; pixel < line.pixels; ++pixel) {
        for (int64_t i = 0; i < row_values; i += kCopiedValues)
          std::memcpy(rows + pixel * kPackedStride + filter_y * row_values + i, inputs + pixel * step + i,
                      kCopiedValues * sizeof(float));
      }
    }
    rows += int64_t{line.pixels} * kPackedStride;
  }
}

void pack_filters(const Matrix& weight, Channels filters, const KSlice& slice, const Microkernel& kernel,
                  float* panel) {
  const Matrix at_position{weight.address({0, slice.filter_y}, slice.filter_x, 0), weight.dtype,
                           weight.batch_strides.outer, weight.column_stride};
  pack_panel({at_position}, {{}, filters.first, slice.channels.first, filters.count, slice.channels.count},
             kernel, panel + int64_t{slice.offset} * kernel.columns);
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
  float* acc = scratch->acc.data();
  for (int64_t row = 0; row < rows && windows.gemm_k() == 0; ++row)
    std::fill_n(acc + row * kAccStride, round_up(filters.count, kernel.columns), 0.0F);

  for (int64_t first_k = 0; first_k < windows.gemm_k(); first_k += kBlockK) {
    const auto block_k = static_cast<int>(std::min<int64_t>(kBlockK, windows.gemm_k() - first_k));
    const int64_t group = filters.first / problem.filters;
    if (packs_filter_rows(windows)) {
      pack_filter_rows(windows, lines, group, *scratch);
    } else {
      for_each_k_slice(windows, first_k, block_k, [&](const KSlice& slice) {
        pack_windows(windows, lines, group, slice, scratch->windows.data());
      });
    }
    for (int column = 0; column < filters.count; column += kernel.columns) {
      const Channels of_panel{filters.first + column, std::min(kernel.columns, filters.count - column)};
      for_each_k_slice(windows, first_k, block_k, [&](const KSlice& slice) {
        pack_filters(problem.weight, of_panel, slice, kernel, scratch->panel.data());
      });
      for (int64_t row = 0; row < rows; row += kernel.max_rows) {
        kernel.multiply({static_cast<int>(std::min<int64_t>(kernel.max_rows, rows - row)), of_panel.count,
                         block_k, &scratch->windows[row * kPackedStride], kPackedStride,
                         scratch->panel.data(), kernel.columns, acc + row * kAccStride + column, kAccStride,
                         first_k == 0});
      }
    }
  }
  for (const Line& line : lines) {
    finish_line(problem, line, filters, acc, kAccStride);
    acc += int64_t{line.pixels} * kAccStride;
  }
}

void direct_conv(const ConvProblem& problem, const Microkernel& kernel, int threads) {
  const Windows& windows = problem.windows;
  threads = threads_worth_waking(problem, threads);
  const int64_t height =
      round_up(ceil_div(windows.count(), ceil_div(windows.count(), kMaxDirectWindows)), kernel.max_rows);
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
