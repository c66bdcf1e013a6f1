#include "dispatch/prepare.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"

namespace ridgeline {
namespace {

constexpr int kTmaAlignment = 16;
constexpr int kLeastPaddedCodeBytes = 1400;  // Padding adds at most 9% to a row this long.

// Makes one of the last two axes contiguous, with every line starting at a multiple of `alignment` bytes.
PartLayout for_matrices(const Tensor& values, bool last, int alignment) {
  const int rank = values.rank();
  if (rank < 2) return {};
  AxisOrder order = row_major(rank);
  if (!last) std::swap(order[rank - 2], order[rank - 1]);
  const int fast_axis = order.back();
  const int multiple = alignment / size_of(values.dtype);
  bool is_laid_out =
      values.strides[fast_axis] == 1 && reinterpret_cast<uintptr_t>(values.data) % alignment == 0;
  for (int axis = 0; axis < rank; ++axis)
    is_laid_out =
        is_laid_out && (axis == fast_axis || values.shape[axis] == 1 || values.strides[axis] % multiple == 0);
  if (is_laid_out) return {};
  return {order, round_up(values.shape[fast_axis], multiple)};
}

// Whether the weight has a scale for each row and block along K, in a format whose kernel loads them by TMA.
bool has_group_scales(const Quantized& parts, bool k_is_last) {
  const Scheme& scheme = parts.scheme;
  if ((k_is_last ? scheme.block_rows : scheme.block_columns) != 1) return false;
  const bool ue8m0 = parts.scales.dtype == Dtype::kUint8 || parts.scales.dtype == Dtype::kFloat8E8m0;
  return scheme.is_integer() || (scheme.format == Format::kMxfp4 && ue8m0 && !parts.has_third &&
                                 (k_is_last ? scheme.block_columns : scheme.block_rows) == 32);
}

// Filters become channels-last, which makes the convolution's results channels-last too, as in PyTorch.
Preparation for_filters(const Tensor& weight, const Backend& backend) {
  if (weight.parts != nullptr)
    fail(Failure::kInvalidType, "weight is a Quantized, but filters must be a plain array");
  const auto [filters, channels] = std::pair(weight.shape[0], weight.shape[1]);
  const ResultType channels_last{
      .shape = as_sizes(weight.shape),
      .order = weight.rank() == 4 ? AxisOrder{0, 2, 3, 1} : AxisOrder{0, 2, 3, 4, 1}};
  const Dims strides = strides_of(channels_last);
  Preparation preparation{.parts = {{{.pitch = channels}}}};
  for (int axis = 0; axis < weight.rank(); ++axis) {
    if (weight.shape[axis] > 1 && weight.strides[axis] != strides[axis])
      preparation.parts[0].order = channels_last.order;
  }
  preparation.transforms_filters =
      weight.rank() == 4 && weight.shape[2] == 3 && weight.shape[3] == 3 &&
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
  const PreparedLayout layout = backend.prepared_layout();
  const bool k_is_last = spec.axes == WeightSpec::kRowsOfK;
  const Quantized* parts = weight.parts;
  Preparation preparation;
  // Padding a 4-bit weight's short rows to whole cache lines would waste much of what it saves.
  const Tensor& values = parts != nullptr ? parts->data : weight;
  const bool is_short =
      is_pair(weight.dtype) && values.size_from_end(k_is_last ? 0 : 1) < kLeastPaddedCodeBytes;
  preparation.parts[0] = for_matrices(values, k_is_last, is_short ? kTmaAlignment : layout.row_alignment);
  if (parts != nullptr && layout.aligns_scales && has_group_scales(*parts, k_is_last)) {
    preparation.parts[1] =
        for_matrices(parts->scales, k_is_last != parts->scheme.is_integer(), kTmaAlignment);
    if (parts->has_third) preparation.parts[2] = for_matrices(parts->third, !k_is_last, kTmaAlignment);
  }
  return preparation;
}

}  // namespace ridgeline
