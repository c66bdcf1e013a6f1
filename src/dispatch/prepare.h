// The policy of `prepare`: how a weight should lie in memory for an operation on a back end.
#pragma once

#include "dispatch/schema.h"

namespace ridgeline {

struct Preparation {
  // The order of the axes in a copy of the weight's values. It is empty if they should stay as they are.
  AxisOrder order;
  int64_t pitch = 0;  // The size to which the copy's innermost axis is padded.
  bool transforms_filters = false;
};

// It also validates the weight. Of the weight's address, only the alignment matters.
Preparation plan_preparation(const Operation& operation, const Tensor& weight);

}  // namespace ridgeline
