// Whether strided arrays share memory. Views that only interleave, such as two column blocks of one matrix,
// do not. Strides so tangled that a bounded search cannot tell count as sharing.
#pragma once

#include "core/tensor.h"

namespace ridgeline {

bool overlap(const Tensor& first, const Tensor& second);

bool overlaps_itself(const Tensor& tensor);

// The same elements at the same indices.
bool same_elements(const Tensor& first, const Tensor& second);

}  // namespace ridgeline
