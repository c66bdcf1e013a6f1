// Quantised arguments and results: which parts fit together, and how kernels see them.
#pragma once

#include "core/operand.h"
#include "core/quantized.h"
#include "dispatch/array_name.h"
#include "dispatch/shape_rules.h"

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
  visit(ArrayName{name, parts->part_name(0)}, parts->data);
  visit(ArrayName{name, parts->part_name(1)}, parts->scales);
  if (parts->has_third) visit(ArrayName{name, parts->part_name(2)}, parts->third);
}

// The last two axes of a tensor, plain or quantised. The batch strides are left at 0.
Matrix matrix_of(const Tensor& tensor);
Operand operand_of(const Tensor& tensor);

// A format with the block and the scales that `quantize` gives it by default.
QuantizedSpec default_spec(Format format);

// Throws, and names the array, unless an array of this shape can be quantised with this scheme.
void check_quantizable(std::string_view name, const Dims& shape, const Scheme& scheme);

// The arrays that make up a result: itself, or its data, its scales and any global scale.
SmallVector<ResultType, 3> parts_of(const ResultType& result);

}  // namespace ridgeline
