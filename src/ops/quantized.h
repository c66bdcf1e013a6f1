// Quantised arguments and results: which parts fit together, and how kernels see them.
#pragma once

#include "core/operand.h"
#include "core/quantized.h"
#include "ops/array_name.h"

namespace ridgeline {

// Checks the parts against one another, and makes `tensor` their logical view. The shorter shapes that
// checkpoints use get their missing axes back, so that all parts have the logical rank. NVFP4's uint8 scales
// are given their real dtype, E4M3, so that any scales that remain uint8 are UE8M0.
void assemble_quantized(std::string_view name, Quantized& parts, Tensor& tensor);

// Calls visit(name, array) for each array that has memory: the tensor itself, or its parts.
template <class Visit>
void for_each_part(std::string_view name, const Tensor& tensor, Visit&& visit) {
  const Quantized* parts = tensor.parts;
  if (parts == nullptr) return visit(ArrayName{name}, tensor);
  visit(ArrayName{name, kPartNames[0]}, parts->data);
  visit(ArrayName{name, kPartNames[1]}, parts->scales);
  if (parts->has_global_scale) visit(ArrayName{name, kPartNames[2]}, parts->global_scale);
}

// The last two axes, of a plain tensor too. The batch strides are left at 0.
Matrix matrix_of(const Tensor& tensor);
Operand operand_of(const Tensor& tensor);

// What is to be quantised, and how its scales are stored.
struct QuantizedSpec {
  Scheme scheme;
  Dtype scale_dtype;
  bool has_global_scale = false;
};

QuantizedSpec default_spec(Format format);

struct PartSpec {
  Dims shape;
  Dtype dtype;
};

// The data, the scales and any global scale of a new array. Throws if the scheme does not suit the shape.
SmallVector<PartSpec, 3> part_specs(std::string_view name, const Dims& shape, const QuantizedSpec& spec);

}  // namespace ridgeline
