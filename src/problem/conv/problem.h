// The problems that a convolution is lowered to.
#pragma once

#include "core/epilogue.h"

namespace ridgeline {

// How windows slide along one axis of an image. Positions count the input after any upsampling.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t filter_size = 1;
  int64_t stride = 1;
  int64_t padding = 0;  // The padding before the first position. That after the last is implied by `output`.
  int64_t dilation = 1;

  RL_HOST_DEVICE int64_t position(int64_t window, int64_t filter_index) const {
    return window * stride + filter_index * dilation - padding;
  }
  RL_HOST_DEVICE bool holds(int64_t position) const { return position >= 0 && position < input; }
  // Where the last window starts, counted from the input's last position.
  int64_t last_from_end() const { return position(output - 1, 0) - (input - 1); }
};

// How a 3-D convolution's windows slide through time, with the frames of one video as the images. There is no
// padding: frames that would read some are problems of their own, with fewer filter frames.
struct FrameAxis {
  int64_t filter_size = 1;
  int64_t stride = 1;  // It is 1 if filter_size is.
  int64_t dilation = 1;

  RL_HOST_DEVICE int64_t image(int64_t window, int64_t filter_index) const {
    return window * stride + filter_index * dilation;
  }
};

// A convolution's input, as its sliding windows (the rows of an implicit GEMM). Throughout this file, images
// are matrices whose batch index is (image, y), whose rows are x and whose columns are channels.
struct Windows {
  int64_t images = 0;
  int64_t groups = 1;
  int64_t channels = 0;  // The input channels in each group.
  int64_t upsample = 1;
  WindowAxis along_h;
  WindowAxis along_w;
  Matrix x;
  FrameAxis along_t = {};

  bool span_frames() const { return along_t.filter_size > 1; }
  // `images` counts those of the result, and this those of x.
  int64_t input_images() const { return along_t.image(images - 1, along_t.filter_size - 1) + 1; }
  // A filter's rows are numbered through all its frames.
  RL_HOST_DEVICE int64_t filter_rows() const { return along_t.filter_size * along_h.filter_size; }
  RL_HOST_DEVICE int64_t filter_area() const { return filter_rows() * along_w.filter_size; }
  // The K of the implicit GEMM, which is under 2^31.
  RL_HOST_DEVICE int64_t gemm_k() const { return filter_area() * channels; }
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

  // Maps a position after upsampling to the position in `x`.
  RL_HOST_DEVICE int64_t stored(int64_t position) const {
    return upsample == 1 ? position : position / upsample;
  }
  // The address of the input at a position after upsampling, or null if that lies in the padding.
  RL_HOST_DEVICE const std::byte* address(int64_t image, int64_t y, int64_t column, int64_t channel) const {
    return along_h.holds(y) && along_w.holds(column) ? x.address({image, stored(y)}, stored(column), channel)
                                                     : nullptr;
  }
};

enum class ConvAlgorithm : uint8_t { kAuto, kDirect, kWinograd };

// out = epilogue(each window x each filter of its group). The result is never empty.
struct ConvProblem {
  Windows windows;
  int64_t filters = 0;  // The output channels in each group.
  Matrix weight;        // Each filter is laid out as an image.
  // Optional: the same filters after the Winograd transform, as the back end's TransformProblem writes them.
  std::byte* transformed = nullptr;
  bool weight_pdl_safe = false;  // Whether the weight is safe to load before the PDL wait.
  ConvAlgorithm algorithm = ConvAlgorithm::kAuto;
  Matrix out;
  // The epilogue is never gated and has no alpha. Its bias is the same for all pixels of an image, and any
  // scale comes first and is the same for all images.
  Epilogue epilogue;

  bool depthwise() const { return windows.channels == 1 && windows.groups > 1 && !windows.span_frames(); }
};

template <class Visit>
void for_each_address(ConvProblem& problem, Visit&& visit) {
  auto& [windows, filters, weight, transformed, weight_pdl_safe, algorithm, out, epilogue] = problem;
  auto& [images, groups, channels, upsample, along_h, along_w, x, along_t] = windows;
  for (std::byte** address : {&x.data, &weight.data, &transformed, &out.data}) visit(*address);
  for_each_address(epilogue, visit);
}

// The Winograd filter transform of an ungrouped 3x3 weight, which gives a ConvProblem's `transformed`.
struct TransformProblem {
  int64_t filters = 0;
  int64_t channels = 0;
  Matrix weight;
  std::byte* transformed = nullptr;
  int64_t frames = 1;
};

template <class Visit>
void for_each_address(TransformProblem& problem, Visit&& visit) {
  auto& [filters, channels, weight, transformed, frames] = problem;
  for (std::byte** address : {&weight.data, &transformed}) visit(*address);
}

}  // namespace ridgeline
