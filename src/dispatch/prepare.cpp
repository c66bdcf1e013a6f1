#include "dispatch/prepare.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"

namespace ridgeline {
namespace {

// Makes K contiguous, with every row starting at a multiple of `alignment` bytes.
Preparation for_matrices(const Tensor& values, bool k_is_last, int alignment) {
  const int rank = values.rank();
  if (rank < 2) return {};
  AxisOrder order = row_major(rank);
  if (!k_is_last) std::swap(order[rank - 2], order[rank - 1]);
  const int k_axis = order.back();
  const int multiple = alignment / size_of(values.dtype);
  bool is_laid_out = values.strides[k_axis] == 1 && reinterpret_cast<uintptr_t>(values.data) % alignment == 0;
  for (int axis = 0; axis < rank; ++axis)
    is_laid_out = is_laid_out && (axis == k_axis || values.strides[axis] % multiple == 0);
  if (is_laid_out) return {};
  return {order, round_up(values.shape[k_axis], multiple)};
}

// Filters become channels-last, which makes the convolution's results channels-last too, as in PyTorch.
Preparation for_filters(const Tensor& weight, const Backend& backend) {
  if (weight.parts != nullptr)
    fail(Failure::kInvalidType, "weight is a Quantized, but filters must be a plain array");
  const auto [filters, channels] = std::pair(weight.shape[0], weight.shape[1]);
  const ResultType channels_last{.shape = as_sizes(weight.shape), .order = {0, 2, 3, 1}};
  const Dims strides = strides_of(channels_last);
  Preparation preparation{.pitch = channels};
  for (int axis = 0; axis < weight.rank(); ++axis) {
    if (weight.shape[axis] > 1 && weight.strides[axis] != strides[axis])
      preparation.order = channels_last.order;
  }
  preparation.transforms_filters =
      weight.shape[2] == 3 && weight.shape[3] == 3 &&
      std::min(filters, channels) >= backend.prepared_layout().least_winograd_channels &&
      backend.transformed_filters(filters, channels, weight.dtype).has_value();
  return preparation;
}

}  // namespace

Preparation plan_preparation(const Operation& operation, const Tensor& weight) {
  const WeightSpec& spec = operation.weight;
  if (weight.rank() < spec.least_rank || weight.rank() > spec.most_rank)
    fail(Failure::kInvalidValue, "weight has shape ", weight.shape, ", but must be ", spec.shape);
  if (weight.parts == nullptr && !is_plain(weight.dtype)) refuse_dtype({"weight"}, name_of(weight.dtype));
  const Backend& backend = required_backend(weight.device);
  if (spec.axes == WeightSpec::kFilters) return for_filters(weight, backend);
  return for_matrices(weight.parts != nullptr ? weight.parts->data : weight,
                      spec.axes == WeightSpec::kRowsOfK, backend.prepared_layout().row_alignment);
}

}  // namespace ridgeline
