// The helpers that shape rules are written with. They all work on symbolic sizes, and on an input of any
// rank.
#pragma once

#include <optional>

#include "core/quantized.h"
#include "core/symbolic_size.h"
#include "dispatch/arguments.h"

namespace ridgeline {

// A format, and how its scales are stored.
struct QuantizedSpec {
  Scheme scheme;
  Dtype scale_dtype;
  bool has_global_scale = false;
};

// A permutation of the axes, from the outermost in memory to the innermost. Empty means row-major.
using AxisOrder = SmallVector<int, kMaxRank + 2>;

// Describes a newly allocated result, which is dense.
struct ResultType {
  Sizes shape;
  Dtype dtype = Dtype::kFloat32;
  std::optional<QuantizedSpec> quantized = {};
  AxisOrder order = {};
};

using ResultTypes = SmallVector<ResultType, kMaxResults>;

// The shape, without its last `dropped` axes.
Sizes sizes_of(const Tensor& tensor, int dropped = 0);

// Axis 0 is the last. A missing axis has size 1.
Size size_from_end(const Tensor& tensor, int axis);

// The stride without its sign. It is 0 along an axis that is missing or has size 1.
Size step_from_end(const Tensor& tensor, int axis);

// Broadcasts by NumPy's rules. Sizes that do not broadcast are left for the operation's check to refuse.
Sizes broadcast(const Sizes& first, const Sizes& second);

// Returns the row-major order of `rank` axes.
AxisOrder row_major(int rank);

// Returns the strides in elements. The shape must not be symbolic.
Dims strides_of(const ResultType& type);

}  // namespace ridgeline
