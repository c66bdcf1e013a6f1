// The policy of `prepare`: how a weight should lie in memory for an operation on a back end.
#pragma once

#include "dispatch/schema.h"

namespace ridgeline {

struct PartLayout {
  AxisOrder order;    // The order of the axes in a copy. It is empty if the array should stay as it is.
  int64_t pitch = 0;  // The size to which the copy's innermost axis is padded.
};

struct Preparation {
  std::array<PartLayout, 3> parts;  // Of the values, and of a quantised weight's other parts.
  bool transforms_filters = false;
};

// It also validates the weight. Of its parts' addresses, only the alignment matters.
Preparation plan_preparation(const Operation& operation, const Tensor& weight);

}  // namespace ridgeline
