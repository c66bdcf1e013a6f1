#include "ops/conv/images.h"

namespace ridgeline::images {

bool is_channels_last(const Tensor& tensor, int channel_axis) {
  const int channels = tensor.rank() - 1 - channel_axis;  // From the end.
  if (channel_axis < 0 || channels < 0 || size_from_end(tensor, channels) < 2) return false;
  for (int axis = 0; axis < channels; ++axis) {
    if (!(size_from_end(tensor, axis) < 2))
      return step_from_end(tensor, channels) < step_from_end(tensor, axis);
  }
  return false;
}

AxisOrder channels_last_order(int rank, int channel_axis) {
  AxisOrder order;
  for (int axis = 0; axis < rank; ++axis) {
    if (axis != channel_axis) order.push_back(axis);
  }
  order.push_back(channel_axis);
  return order;
}

}  // namespace ridgeline::images
