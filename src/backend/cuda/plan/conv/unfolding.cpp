// Plans the im2col and padding copies of a convolution.
#include "backend/cuda/plan/conv/unfolding.h"

#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline {
namespace {

bool tma_can_read(const Windows& windows) {
  const Matrix& x = windows.x;
  const bool broadcast = (windows.input_images() > 1 && x.batch_strides.outer == 0) ||
                         (windows.along_h.input > 1 && x.batch_strides.inner == 0);
  // Past a group's last channel, a stage must read zeros and not the next group.
  return windows.upsample == 1 && !broadcast &&
         (windows.groups == 1 || windows.channels % stage_channels(windows) == 0) &&
         tma_addressable(x, windows.along_w.input, windows.groups * windows.channels);
}

}  // namespace

Windows pixels_of(Windows windows) {
  windows.images = windows.input_images();
  windows.along_t = {};
  for (WindowAxis* axis : {&windows.along_h, &windows.along_w})
    *axis = {.input = axis->input, .output = axis->input};
  return windows;
}

// The copy's rows start on memory sectors, or on cache lines once they are longer than one.
Unfolding unfolding_of(const Windows& source, int64_t channel_pitch, std::byte* destination) {
  const int64_t k = source.filter_area() * channel_pitch;
  const int64_t line = stage_channels(source);
  return {source, channel_pitch, round_up(k, k < line ? line / 4 : line), destination};
}

ReadableImages readable_images(const Windows& windows, std::byte* workspace) {
  if (tma_can_read(windows)) return {windows};
  const int64_t channels = round_up(windows.channels, stage_channels(windows));
  const int64_t pixel = windows.groups * channels;
  const int64_t row = windows.along_w.input * pixel;
  ReadableImages readable{windows, unfolding_of(pixels_of(windows), channels, workspace)};
  readable.windows.x = {workspace, windows.x.dtype, pixel, 1, {windows.along_h.input * row, row}};
  readable.windows.channels = channels;
  readable.windows.upsample = 1;
  return readable;
}

}  // namespace ridgeline
