#include "ops/attention/attention_rules.h"

#include <cmath>
#include <numeric>

#include "core/error.h"

namespace ridgeline::attention {
namespace {

double number(const Arguments& arguments, Attribute which) { return arguments.attributes[which].number; }

void check_attributes(const Arguments& arguments) {
  const double scale = number(arguments, kScale);
  if (scale != INFINITY && !std::isfinite(static_cast<float>(scale)))
    fail(Failure::kInvalidValue, "scale is ", scale, ", but must be finite in float32");
  if (const double cap = number(arguments, kSoftcap);
      cap != 0 && !(cap > 0 && std::isnormal(static_cast<float>(cap))))
    fail(Failure::kInvalidValue, "softcap is ", cap, ", but must be positive and finite");
  for (const Attribute side : {kLeft, kRight}) {
    if (const double keys = number(arguments, side); !(keys >= -1 && keys == std::floor(keys)))
      fail(Failure::kInvalidValue, "a side of the window is ", keys,
           ", but must be a whole number of keys, or -1 for no limit");
  }
}

// Dense, with its axes in the order of q's strides and each row's values side by side.
Dims strides_following(const Tensor& q, const Dims& shape) {
  const int rows_axes = shape.size() - 1;
  Dims order = shape;  // Outermost first.
  std::iota(order.begin(), order.end(), 0);
  const auto stride = [&](int64_t axis) {
    return std::abs(q.stride_from_end(rows_axes - static_cast<int>(axis)));
  };
  // Axes that q broadcasts keep their places.
  for (int first = 0; first < rows_axes; ++first) {
    for (int second = first + 1; second < rows_axes; ++second) {
      if (stride(order[first]) != 0 && stride(order[second]) > stride(order[first]))
        std::swap(order[first], order[second]);
    }
  }
  Dims strides = shape;
  int64_t step = 1;
  for (int place = rows_axes; place >= 0; --place) {
    const auto axis = static_cast<int>(order[place]);
    strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

int window_side(double keys) {
  return keys < 0 || keys > kLongestAttentionAxis ? kLongestAttentionAxis : static_cast<int>(keys);
}

}  // namespace

void check_count(std::string_view what, double count) {
  if (count >= kLongestAttentionAxis)
    fail(Failure::kInvalidValue, what, " come to ", count, ", but must be fewer than 2^29");
}

ResultSpec check_heads(const Operation& operation, const Arguments& arguments, Layouts layouts, Dims shape) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const Tensor& v = *arguments.inputs[kV];
  const auto name = [&](Input which) { return operation.inputs[which].name; };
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

  shape.remove(shape.size() - 1);
  check_count("the queries of all heads",
              std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<double>()));
  ResultSpec result{shape, q.dtype, q.device};
  if (number(arguments, kReturnLse) != 0) result.second = {shape, Dtype::kFloat32};
  result.shape.push_back(v.shape.back());
  result.strides = strides_following(q, result.shape);
  return result;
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
  const Tensor& out = *arguments.out;
  const auto size = [](const Tensor& tensor, int axis) {
    return static_cast<int>(tensor.size_from_end(axis));
  };
  const double scale = number(arguments, kScale);
  AttentionProblem problem{
      .sequences = size(out, layouts.queries.batch),
      .heads = size(q, layouts.queries.head),
      .kv_heads = size(k, layouts.keys.head),
      .queries = size(q, layouts.queries.row),
      .keys = size(k, layouts.keys.row),
      .head_dim = size(q, 0),
      .head_dim_v = size(out, 0),
      .left = window_side(number(arguments, kLeft)),
      .right = number(arguments, kCausal) != 0 ? 0 : window_side(number(arguments, kRight)),
      .scale = static_cast<float>(scale != INFINITY ? scale : 1 / std::sqrt(std::max(size(q, 0), 1))),
      .softcap = static_cast<float>(number(arguments, kSoftcap)),
      .q = matrices_of(q, layouts.queries),
      .k = matrices_of(k, layouts.keys),
      .v = matrices_of(*arguments.inputs[kV], layouts.keys),
      .out = matrices_of(out, layouts.queries)};
  if (arguments.second != nullptr) problem.log_sum_exp = matrices_of(*arguments.second, layouts.queries, 1);
  if (const Tensor* sinks = arguments.inputs[kSinks])
    problem.sinks = {
        .data = sinks->data, .dtype = sinks->dtype, .batch_strides = {0, sinks->stride_from_end(0)}};
  return problem;
}

}  // namespace ridgeline::attention
