#include "dispatch/shape_rules.h"

#include <cstdlib>

namespace ridgeline {

Sizes sizes_of(const Tensor& tensor, int dropped) {
  Sizes sizes;
  for (int axis = tensor.rank() - 1; axis >= dropped; --axis) sizes.push_back(size_from_end(tensor, axis));
  return sizes;
}

Size size_from_end(const Tensor& tensor, int axis) {
  if (tensor.symbolic == nullptr || axis >= tensor.rank()) return tensor.size_from_end(axis);
  return tensor.symbolic->shape[tensor.rank() - 1 - axis];
}

Size step_from_end(const Tensor& tensor, int axis) {
  if (tensor.symbolic == nullptr) return std::abs(tensor.stride_from_end(axis));
  return size_from_end(tensor, axis) == 1 ? 0 : tensor.symbolic->strides[tensor.rank() - 1 - axis];
}

Sizes broadcast(const Sizes& first, const Sizes& second) {
  Sizes result = first;
  while (result.size() < second.size()) result.insert(0, 1);
  for (int axis = 0; axis < second.size(); ++axis) {
    Size& size = result[result.size() - second.size() + axis];
    if (size == 1) size = second[axis];
  }
  return result;
}

AxisOrder row_major(int rank) {
  AxisOrder order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

Dims strides_of(const ResultType& type) {
  Dims strides = as_dims(type.shape);
  int64_t step = 1;
  for (int place = strides.size() - 1; place >= 0; --place) {
    const int axis = type.order.empty() ? place : type.order[place];
    strides[axis] = step;
    step *= std::max<int64_t>(type.shape[axis].value(), 1);
  }
  return strides;
}

}  // namespace ridgeline
