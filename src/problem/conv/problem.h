// The form that a convolution is lowered to.
#pragma once

#include "core/epilogue.h"

namespace ridgeline {

// How windows slide along one axis of an image. Positions count the input after any upsampling.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t filter_size = 1;
  int64_t stride = 1;
  int64_t padding = 0;  // Before the first position. What follows the last is implied by `output`.
  int64_t dilation = 1;

  RL_HOST_DEVICE int64_t position(int64_t window, int64_t tap) const {
    return window * stride + tap * dilation - padding;
  }
  RL_HOST_DEVICE bool holds(int64_t position) const { return position >= 0 && position < input; }
  // Where the last window starts, counted from the input's last position.
  int64_t last_from_end() const { return position(output - 1, 0) - (input - 1); }
};

// Here and below, images are matrices whose batch is (image, y), whose rows are x and whose columns are
// channels.
struct Windows {
  int64_t images = 0;
  int64_t groups = 1;
  int64_t channels = 0;  // Of a group.
  int64_t upsample = 1;
  WindowAxis along_h;
  WindowAxis along_w;
  Matrix x;

  RL_HOST_DEVICE int64_t filter_area() const { return along_h.filter_size * along_w.filter_size; }
  RL_HOST_DEVICE int64_t depth() const { return filter_area() * channels; }  // Under 2^31.
  RL_HOST_DEVICE int64_t per_image() const { return along_h.output * along_w.output; }
  RL_HOST_DEVICE int64_t count() const { return images * per_image(); }

  bool suit_winograd() const {
    const auto suits = [](const WindowAxis& axis) {
      return axis.filter_size == 3 && axis.stride == 1 && axis.dilation == 1;
    };
    return suits(along_h) && suits(along_w);
  }

  struct Place {
    int64_t image;
    int64_t y;
    int64_t x;
  };
  RL_HOST_DEVICE Place place_of(int64_t window) const {
    const int64_t line = window / along_w.output;
    return {line / along_h.output, line % along_h.output, window % along_w.output};
  }

  RL_HOST_DEVICE int64_t stored(int64_t position) const {
    return upsample == 1 ? position : position / upsample;
  }
  // At a position of the input. Null in the padding.
  RL_HOST_DEVICE const std::byte* address(int64_t image, int64_t y, int64_t column, int64_t channel) const {
    return along_h.holds(y) && along_w.holds(column) ? x.address({image, stored(y)}, stored(column), channel)
                                                     : nullptr;
  }
};

enum class ConvAlgorithm : uint8_t { kAuto, kDirect, kWinograd };

// out = epilogue(each window x each filter of its group). The result is never empty.
struct ConvProblem {
  Windows windows;
  int64_t filters = 0;  // Of a group.
  Matrix weight;        // Each filter as an image.
  std::byte* transformed =
      nullptr;  // Optional: the same filters in the layout of backend/cpu/conv/winograd_layout.h.
  bool weight_pdl_safe = false;  // It can be read while the previous kernel still runs.
  ConvAlgorithm algorithm = ConvAlgorithm::kAuto;
  Matrix out;
  Epilogue epilogue;  // Never gated or scaled. The bias is the same for all pixels of an image.

  bool depthwise() const { return windows.channels == 1 && windows.groups > 1; }
};

template <class Visit>
void for_each_address(ConvProblem& problem, Visit&& visit) {
  auto& [windows, filters, weight, transformed, weight_pdl_safe, algorithm, out, epilogue] = problem;
  auto& [images, groups, channels, upsample, along_h, along_w, x] = windows;
  for (std::byte** address : {&x.data, &weight.data, &transformed, &out.data}) visit(*address);
  for_each_address(epilogue, visit);
}

// Writes the `transformed` of an ungrouped 3x3 weight.
struct TransformProblem {
  int64_t filters = 0;
  int64_t channels = 0;
  Matrix weight;
  std::byte* transformed = nullptr;
};

template <class Visit>
void for_each_address(TransformProblem& problem, Visit&& visit) {
  auto& [filters, channels, weight, transformed] = problem;
  for (std::byte** address : {&weight.data, &transformed}) visit(*address);
}

}  // namespace ridgeline
