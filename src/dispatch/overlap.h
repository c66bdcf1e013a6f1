// Whether strided arrays share memory. Views that only interleave, such as two column blocks of one matrix,
// do not. Strides so tangled that a bounded search cannot tell count as sharing.
#pragma once

#include "core/tensor.h"

namespace ridgeline {

// The addresses from an array's lowest byte to just past its highest.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  bool meets(const Span& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

Span span_of(const Tensor& tensor);

bool overlap(const Tensor& first, const Tensor& second);

bool overlaps_itself(const Tensor& tensor);

// Whether both arrays have the same elements at the same indices.
bool same_elements(const Tensor& first, const Tensor& second);

}  // namespace ridgeline
