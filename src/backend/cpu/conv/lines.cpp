// Packs lines of input pixels, and applies the epilogue to lines of output pixels.
#include "backend/cpu/conv/lines.h"

#include <algorithm>
#include <array>

#include "backend/cpu/activation.h"
#include "backend/cpu/epilogue.h"
#include "backend/cpu/vectorised.h"
#include "core/arithmetic.h"

namespace ridgeline::cpu {
namespace {

static_assert(kMaxLinePixels <= kMaxEpilogueColumns);

// Packs one channel at a time, since the planes of an NCHW image tend to share their cache sets.
template <Dtype kDtype>
void pack_planes(const Matrix& pixels, int count, int channels, float* rows, int64_t stride) {
  for (int channel = 0; channel < channels; ++channel) {
    const std::byte* address = pixels.address({}, 0, channel);
    for (int i = 0; i < count; ++i, address += pixels.row_stride * size_of(kDtype))
      rows[i * stride + channel] = upcast(load_bits(address, kDtype), kDtype);
  }
}

// There may be few filters, so each step of the epilogue covers the whole line.
void finish_pixels(const ConvProblem& problem, const Block& block, float* rows, int64_t stride) {
  const Epilogue& epilogue = problem.epilogue;
  if (epilogue.bias.present()) {
    std::array<float, kMaxLinePixels> bias;
    pack_rows(epilogue.bias, {block.batch, 0, block.first_column, 1, block.columns}, bias.data(), 0);
    vectorised([&, block, rows, stride] {
      for (int64_t pixel = 0; pixel < block.rows; ++pixel) {
        float* __restrict acc = rows + pixel * stride;
        for (int i = 0; i < block.columns; ++i) acc[i] += bias[i];
      }
    });
  }
  for (int64_t pixel = 0; pixel < block.rows && epilogue.activation.kind != ActivationKind::kNone; ++pixel)
    activate(epilogue.activation, rows + pixel * stride, block.columns);
  for (int64_t pixel = 0; pixel < block.rows && epilogue.residual.present(); ++pixel)
    add_scaled(epilogue.residual, 1,
               {block.batch, block.first_row + pixel, block.first_column, 1, block.columns},
               rows + pixel * stride);
  for (int64_t pixel = 0; pixel < block.rows && epilogue.relu_after_residual; ++pixel)
    activate({ActivationKind::kRelu}, rows + pixel * stride, block.columns);
  store_rows(problem.out, block, rows, stride);
}

}  // namespace

void pack_line(const Windows& windows, const Line& line, Channels channels, float* rows, int64_t stride) {
  const auto is_padding = [&](int i) {
    return !windows.along_h.holds(line.y) || !windows.along_w.holds(line.x + i * line.step);
  };
  int begin = 0;
  int end = line.pixels;
  for (; begin < end && is_padding(begin); ++begin) std::fill_n(rows + begin * stride, channels.count, 0.0F);
  for (; begin < end && is_padding(end - 1); --end)
    std::fill_n(rows + (end - 1) * stride, channels.count, 0.0F);

  // With upsampling by u, every u-th pixel is again evenly spaced in memory.
  const Matrix& x = windows.x;
  for (int64_t first = begin; first < std::min<int64_t>(end, begin + windows.upsample); ++first) {
    const Matrix pixels{x.address({line.image, windows.stored(line.y)},
                                  windows.stored(line.x + first * line.step), channels.first),
                        x.dtype, x.row_stride * line.step, x.column_stride};
    const auto count = static_cast<int>(ceil_div(end - first, windows.upsample));
    if (x.column_stride == 1 && channels.count >= kShortRow) {
      pack_rows(pixels, {{}, 0, 0, count, channels.count}, rows + first * stride, stride * windows.upsample);
    } else {
      visit_dtype(x.dtype, [&](auto type) {
        pack_planes<type.kValue>(pixels, count, channels.count, rows + first * stride,
                                 stride * windows.upsample);
      });
    }
  }
}

void finish_line(const ConvProblem& problem, const Line& line, Channels filters, float* rows,
                 int64_t stride) {
  const BatchIndex batch{line.image, line.y};
  if (problem.out.row_stride != 1) {
    return finish_pixels(problem, {batch, line.x, filters.first, line.pixels, filters.count}, rows, stride);
  }
  Epilogue epilogue = problem.epilogue;
  epilogue.bias = epilogue.bias.transposed();
  epilogue.residual = epilogue.residual.transposed();
  std::array<float, kMaxLinePixels> values;
  for (int filter = 0; filter < filters.count; ++filter) {
    for (int i = 0; i < line.pixels; ++i) values[i] = rows[i * stride + filter];
    apply_epilogue(epilogue, problem.out.transposed(),
                   {batch, filters.first + filter, line.x, 1, line.pixels}, values.data());
  }
}

int threads_worth_waking(const ConvProblem& problem, int threads) {
  const Windows& windows = problem.windows;
  const double work = static_cast<double>(windows.count() + 16) *
                      static_cast<double>(windows.groups * problem.filters) *
                      static_cast<double>(windows.gemm_k() + 16);
  return static_cast<int>(std::clamp<double>(work / (1 << 20), 1, threads));
}

}  // namespace ridgeline::cpu
