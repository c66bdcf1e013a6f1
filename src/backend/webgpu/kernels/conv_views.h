// A convolution's arrays, whose axes are (image or filter, y, x, channel).
#pragma once

#include "backend/webgpu/launch/dispatch.h"
#include "backend/webgpu/launch/parts.h"
#include "problem/conv/problem.h"

namespace ridgeline::webgpu {

enum ConvView : uint8_t { kX, kWeight, kBias, kResidual, kOut };

// They can be split by images, and by filters if there is one group.
inline Views views_of(const ConvProblem& problem) {
  const auto& [images, groups, channels, upsample, along_h, along_w, x, along_t] = problem.windows;
  const int64_t filters = groups * problem.filters;
  const int by_filters = groups == 1 ? 1 : -1;
  const Extents result{images, along_h.output, along_w.output, filters};
  return {View::of("x", x, {images, along_h.input / upsample, along_w.input / upsample, groups * channels})
              .split({0, -1, -1, -1}),
          View::of("weight", problem.weight, {filters, along_h.filter_size, along_w.filter_size, channels})
              .split({by_filters, -1, -1, -1}),
          View::of("bias", problem.epilogue.bias, {images, 1, 1, filters})
              .split({0, -1, -1, by_filters})
              .along(3),
          View::of("residual", problem.epilogue.residual, result).split({0, -1, -1, by_filters}).along(3),
          View::of("out", problem.out, result).split({0, -1, -1, by_filters}).along(3).writing()};
}

inline Dispatch& add_windows(Dispatch& dispatch, const Windows& windows) {
  return dispatch.integer("height", windows.along_h.input)
      .integer("width", windows.along_w.input)
      .integer("out_height", windows.along_h.output)
      .integer("out_width", windows.along_w.output)
      .integer("padding_h", windows.along_h.padding)
      .integer("padding_w", windows.along_w.padding);
}

}  // namespace ridgeline::webgpu
