// The epilogue of a thread that holds one run of filters on four pixels of an image.
#pragma once

#include "cuda/quantize/packed_run.cuh"
#include "plan/conv/patches.h"

namespace ridgeline::gpu {

inline constexpr int kRunPixels = 4;
using PixelRuns = RunValues[kRunPixels];

// A depthwise kernel's thread makes a strip: a few results, one below the other.
inline constexpr int kStripRows = kRunPixels;
using Strips = ResultTiles<kStripRows, 1>;

// The pixels lie kAcross to a line, half a square apart, on consecutive lines. Those outside the result are
// passed over. `whole` is has_runs_of_results.
template <Dtype kDtype, int kAcross>
RL_DEVICE void finish_runs(const ConvProblem& problem, bool whole, PixelPlace first, int filter,
                           PixelRuns& sums) {
  constexpr int kSpacing = kSquareSide / 2;
  const Epilogue& epilogue = problem.epilogue;
  const int length = min(kRunValues, static_cast<int>(problem.windows.groups * problem.filters) - filter);
  const int lines = length > 0 ? static_cast<int>(problem.windows.down.output) - first.y : 0;
  const int columns = static_cast<int>(problem.windows.across.output) - first.x;
  const auto inside = [&](int pixel) {
    return pixel / kAcross < lines && pixel % kAcross * kSpacing < columns;
  };
  if (!inside(0)) return;
  const auto run_of = [&](int pixel) {
    return Run{
        {first.image, first.y + pixel / kAcross}, first.x + pixel % kAcross * kSpacing, filter, length};
  };
  const auto address_in = [&](Matrix matrix, int pixel) {
    matrix.dtype = kDtype;
    matrix.column_stride = 1;
    return matrix.address({first.image, first.y}, first.x, filter) +
           (pixel / kAcross * matrix.batch_strides.inner + pixel % kAcross * kSpacing * matrix.row_stride) *
               size_of(kDtype);
  };
  const auto add = [&](int pixel, const auto& terms) {
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) sums[pixel][i] += terms[i];
  };

  if (epilogue.bias.present()) {
    RunValues bias;
    load_run(epilogue.bias, run_of(0), bias);
#pragma unroll
    for (int pixel = 0; pixel < kRunPixels; ++pixel) add(pixel, bias);
  }
  visit_activation<ptx::FastMath>(epilogue.activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kRunPixels * kRunValues; ++i)
      sums[i / kRunValues][i % kRunValues] = function(sums[i / kRunValues][i % kRunValues]);
  });

  if (whole) [[likely]] {
    if (epilogue.residual.present()) {
      PackedRun<kDtype> residuals[kRunPixels];
#pragma unroll
      for (int pixel = 0; pixel < kRunPixels; ++pixel)
        residuals[pixel] = PackedRun<kDtype>::at(address_in(epilogue.residual, pixel), inside(pixel));
#pragma unroll
      for (int pixel = 0; pixel < kRunPixels; ++pixel) add(pixel, residuals[pixel]);
    }
#pragma unroll
    for (int pixel = 0; pixel < kRunPixels; ++pixel) {
      if (inside(pixel)) PackedRun<kDtype>::rounded(sums[pixel]).store(address_in(problem.out, pixel));
    }
    return;
  }
  Matrix out = problem.out;
  out.dtype = kDtype;
  // Rolled, to keep the code short: each turn moves the next pixel's sums to the front.
#pragma unroll 1
  for (int pixel = 0; pixel < kRunPixels; ++pixel) {
    if (inside(pixel)) {
      if (epilogue.residual.present()) {
        RunValues residual;
        load_run(epilogue.residual, run_of(pixel), residual);
        add(0, residual);
      }
      store_run(out, run_of(pixel), sums[0]);
    }
#pragma unroll
    for (int i = kRunValues; i < kRunPixels * kRunValues; ++i)
      sums[i / kRunValues - 1][i % kRunValues] = sums[i / kRunValues][i % kRunValues];
  }
}

}  // namespace ridgeline::gpu
