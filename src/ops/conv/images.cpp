#include "ops/conv/images.h"

#include <cmath>

#include "core/error.h"

namespace ridgeline::images {

bool is_channels_last(const Tensor& tensor, int channel_axis) {
  if (tensor.shape[channel_axis] < 2) return false;
  for (int axis = tensor.rank() - 1; axis > channel_axis; --axis) {
    if (tensor.shape[axis] > 1)
      return std::abs(tensor.strides[channel_axis]) < std::abs(tensor.strides[axis]);
  }
  return false;
}

Dims channels_last_strides(Dims shape, int channel_axis) {
  shape.push_back(shape.remove(channel_axis));
  Dims strides = contiguous_strides(shape);
  strides.insert(channel_axis, strides.remove(strides.size() - 1));
  return strides;
}

int64_t count_of(std::string_view name, const AttributeValue& value, int64_t least) {
  const double number = value.number;
  if (number >= static_cast<double>(least) && number <= INT32_MAX && number == std::floor(number))
    return static_cast<int64_t>(number);
  fail(Failure::kInvalidValue, name, " is ", number, ", but must be a whole number from ", least,
       " to 2^31 - 1");
}

}  // namespace ridgeline::images
