#include "ops/attention/attention_rules.h"

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "dispatch/c_fields.h"

namespace ridgeline::attention {
namespace {

void check_attributes(const Arguments& arguments) {
  const double scale = arguments.real(kScale);
  if (scale != INFINITY && !std::isfinite(static_cast<float>(scale)))
    fail(Failure::kInvalidValue, "scale is ", scale, ", but must be finite in float32");
  if (const double cap = arguments.real(kSoftcap);
      cap != 0 && !(cap > 0 && std::isnormal(static_cast<float>(cap))))
    fail(Failure::kInvalidValue, "softcap is ", cap, ", but must be positive and finite");
  for (const int64_t keys : arguments.pair(kWindow)) {
    if (keys < -1)
      fail(Failure::kInvalidValue, "a side of the window is ", keys,
           ", but must be a whole number of keys, or -1 for no limit");
  }
}

// Orders the result's axes like q's strides, but with head_dim contiguous. Axes along which q is broadcast
// keep their places.
AxisOrder order_following(const Tensor& q, int rank) {
  AxisOrder order = row_major(rank);
  Sizes steps;
  for (int axis = 0; axis < rank - 1; ++axis) steps.push_back(step_from_end(q, rank - 1 - axis));
  for (int first = 0; first < steps.size(); ++first) {
    for (int second = first + 1; second < steps.size(); ++second) {
      if (steps[order[first]] != 0 && steps[order[first]] < steps[order[second]])
        std::swap(order[first], order[second]);
    }
  }
  return order;
}

int window_side(int64_t keys) {
  return keys < 0 || keys > kLongestAttentionAxis ? kLongestAttentionAxis : static_cast<int>(keys);
}

}  // namespace

void check_count(std::string_view what, double count) {
  if (count >= kLongestAttentionAxis)
    fail(Failure::kInvalidValue, what, " come to ", count, ", but must be fewer than 2^29");
}

void check_heads(const Arguments& arguments, Layouts layouts, const Dims& rows) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const Tensor& v = *arguments.inputs[kV];
  const auto name = [&](Input which) { return arguments.input_name(which); };
  for (const Input which : {kK, kV}) {
    if (const Dtype dtype = arguments.inputs[which]->dtype; dtype != q.dtype)
      fail(Failure::kInvalidType, name(which), " is ", name_of(dtype), ", but must be ", name_of(q.dtype),
           " like q");
  }
  if (k.shape.back() != q.shape.back())
    fail(Failure::kInvalidValue, name(kK), " has shape ", k.shape, ", but must have q's head size, ",
         q.shape.back());
  const int64_t kv_heads = k.size_from_end(layouts.keys.head);
  const int64_t keys = k.size_from_end(layouts.keys.row);
  if (v.size_from_end(layouts.keys.head) != kv_heads || v.size_from_end(layouts.keys.row) != keys)
    fail(Failure::kInvalidValue, name(kV), " has shape ", v.shape,
         ", but must have the heads and the length of ", name(kK), ", whose shape is ", k.shape);
  const int64_t heads = q.size_from_end(layouts.queries.head);
  if (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0))
    fail(Failure::kInvalidValue, "q has ", heads, " heads, but must have a multiple of ", name(kK), "'s ",
         kv_heads);
  if (const Tensor* sinks = arguments.inputs[kSinks]; sinks != nullptr && sinks->shape != Dims{heads})
    fail(Failure::kInvalidValue, "sinks has shape ", sinks->shape, ", but must be [", heads, ']');
  check_attributes(arguments);
  check_count("the keys", static_cast<double>(keys));
  check_count("a head's values", static_cast<double>(std::max(q.shape.back(), v.shape.back())));
  check_count("the queries of all heads",
              std::accumulate(rows.begin(), rows.end(), 1.0, std::multiplies<double>()));
}

ResultTypes result_types(const Arguments& arguments, const Sizes& rows) {
  const Tensor& q = *arguments.inputs[kQ];
  ResultTypes types{{.shape = rows, .dtype = q.dtype, .order = order_following(q, rows.size() + 1)}};
  types[0].shape.push_back(size_from_end(*arguments.inputs[kV], 0));
  if (arguments.flag(kReturnLse)) types.push_back({rows, Dtype::kFloat32});
  return types;
}

ResultTypes infer_from_queries(const Arguments& arguments) {
  return result_types(arguments, sizes_of(*arguments.inputs[kQ], 1));
}

void adapt_c_fields(CFields& fields) {
  auto& scale = fields.at<double>("scale");
  if (fields.take<int64_t>("has_scale") == 0) {
    scale = INFINITY;
  } else if (std::isinf(scale)) {
    fail(Failure::kInvalidValue, "scale is ", scale, ", but must be finite in float32");
  }
  const Integers window{fields.take<int64_t>("window_left"), fields.take<int64_t>("window_right")};
  fields.add("window", fields.take<int64_t>("has_window") != 0 ? window : Integers{-1, -1});
  fields.add("return_lse", fields.at<const DLTensor*>("lse") != nullptr);
}

Matrix matrices_of(const Tensor& tensor, Layout layout, int missing_axes) {
  const auto stride = [&](int axis) {
    return axis < missing_axes ? 0 : tensor.stride_from_end(axis - missing_axes);
  };
  return {
      tensor.data, tensor.dtype, stride(layout.row), stride(0), {stride(layout.batch), stride(layout.head)}};
}

AttentionProblem problem_of(const Arguments& arguments, Layouts layouts) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const Tensor& out = *arguments.out();
  const auto size = [](const Tensor& tensor, int axis) {
    return static_cast<int>(tensor.size_from_end(axis));
  };
  const double scale = arguments.real(kScale);
  AttentionProblem problem{
      .sequences = size(out, layouts.queries.batch),
      .heads = size(q, layouts.queries.head),
      .kv_heads = size(k, layouts.keys.head),
      .queries = size(q, layouts.queries.row),
      .keys = size(k, layouts.keys.row),
      .head_dim = size(q, 0),
      .head_dim_v = size(out, 0),
      .left = window_side(arguments.pair(kWindow)[0]),
      .right = arguments.flag(kCausal) ? 0 : window_side(arguments.pair(kWindow)[1]),
      .scale = static_cast<float>(scale != INFINITY ? scale : 1 / std::sqrt(std::max(size(q, 0), 1))),
      .softcap = static_cast<float>(arguments.real(kSoftcap)),
      .q = matrices_of(q, layouts.queries),
      .k = matrices_of(k, layouts.keys),
      .v = matrices_of(*arguments.inputs[kV], layouts.keys),
      .out = matrices_of(out, layouts.queries)};
  if (arguments.results[1] != nullptr)
    problem.log_sum_exp = matrices_of(*arguments.results[1], layouts.queries, 1);
  if (const Tensor* sinks = arguments.inputs[kSinks])
    problem.sinks = {
        .data = sinks->data, .dtype = sinks->dtype, .batch_strides = {0, sinks->stride_from_end(0)}};
  return problem;
}

}  // namespace ridgeline::attention
