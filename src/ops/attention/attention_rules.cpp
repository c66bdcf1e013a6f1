#include "ops/attention/attention_rules.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/gemm/grouped_lowering.h"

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

// Returns the first of q, k and v that is plain, or kSinks if none is.
Input first_plain(const Arguments& arguments) {
  for (const Input which : {kQ, kK, kV}) {
    if (arguments.inputs[which]->parts == nullptr) return which;
  }
  return kSinks;
}

void check_dtypes(const Arguments& arguments) {
  const Dtype dtype = working_dtype(arguments);
  const Input plain = first_plain(arguments);
  for (const Input which : {kQ, kK, kV}) {
    const Tensor& tensor = *arguments.inputs[which];
    if (tensor.parts == nullptr && tensor.dtype != dtype)
      fail(Failure::kInvalidType, arguments.input_name(which), " is ", name_of(tensor.dtype),
           ", but must be ", name_of(dtype), " like ", arguments.input_name(plain));
    if (tensor.parts != nullptr && which != kV && arguments.flag(kQuantizeInput))
      fail(Failure::kInvalidType, arguments.input_name(which),
           " is a Quantized, but with quantize_input must be plain");
  }
  if (const int choice = arguments.choice(kOutDtype);
      choice != 0 && result_dtype(arguments, choice, dtype) != dtype)
    fail(Failure::kInvalidType, "out_dtype is ", kOutDtypeChoices[choice], ", but must be ", name_of(dtype),
         " like ", arguments.input_name(plain));
}

int window_side(int64_t keys) {
  return keys < 0 || keys > kLongestAttentionAxis ? kLongestAttentionAxis : static_cast<int>(keys);
}

}  // namespace

void check_count(std::string_view what, double count) {
  if (count >= kLongestAttentionAxis)
    fail(Failure::kInvalidValue, what, " come to ", count, ", but must be fewer than 2^29");
}

void check_rank(std::string_view name, const Tensor& tensor, int rank, std::string_view axes) {
  if (tensor.rank() != rank)
    fail(Failure::kInvalidValue, name, " has shape ", tensor.shape, ", but must be ", axes);
}

void check_paging(const Tensor& k_cache, const Tensor& table, int64_t sequences) {
  const Dims& cache = k_cache.shape;
  if (!std::has_single_bit(static_cast<uint64_t>(cache[1])))
    fail(Failure::kInvalidValue, "k_cache has shape ", cache, ", but its page size must be a power of two");
  if (table.rank() != 2 || table.shape[0] != sequences)
    fail(Failure::kInvalidValue, "page_table has shape ", table.shape, ", but must be [", sequences,
         ", pages of a sequence]");
  check_count("the pages", static_cast<double>(cache[0]));
  check_count("the keys in a row of page_table",
              static_cast<double>(table.shape[1]) * static_cast<double>(cache[1]));
}

int capacity_of(const Tensor& cache, const Tensor& table) {
  return cache.shape[0] == 0 ? 0 : static_cast<int>(table.shape[1] * cache.shape[1]);
}

Paging paging_of(const Tensor& cache, const Tensor& table) {
  return {.table = indices_of(table),
          .page_count = static_cast<int>(cache.shape[0]),
          .page_shift = std::countr_zero(static_cast<uint64_t>(cache.shape[1])),
          .in_use = true};
}

void add_paging(AttentionProblem& problem, const Tensor& cache, const Tensor& table, const Tensor& lengths) {
  problem.aligns_ends = true;
  problem.keys = capacity_of(cache, table);
  problem.paging = paging_of(cache, table);
  problem.paging.lengths = indices_of(lengths);
}

void check_heads(const Arguments& arguments, Layouts layouts, const Dims& rows) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const Tensor& v = *arguments.inputs[kV];
  const auto name = [&](Input which) { return arguments.input_name(which); };
  check_dtypes(arguments);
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

ResultTypes result_types(const Arguments& arguments, const Sizes& rows) {
  const Tensor& q = *arguments.inputs[kQ];
  ResultTypes types{
      {.shape = rows, .dtype = working_dtype(arguments), .order = order_following(q, rows.size() + 1)}};
  types[0].shape.push_back(size_from_end(*arguments.inputs[kV], 0));
  if (arguments.flag(kReturnLse)) types.push_back({rows, Dtype::kFloat32});
  return types;
}

ResultTypes infer_from_queries(const Arguments& arguments) {
  return result_types(arguments, sizes_of(*arguments.inputs[kQ], 1));
}

void adapt_c_scale(CFields& fields) {
  auto& scale = fields.at<double>("scale");
  if (fields.take<int64_t>("has_scale") == 0) {
    scale = INFINITY;
  } else if (std::isinf(scale)) {
    fail(Failure::kInvalidValue, "scale is ", scale, ", but must be finite in float32");
  }
}

void adapt_c_fields(CFields& fields) {
  adapt_c_scale(fields);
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

bool has_row_scales(const Tensor& tensor) {
  const Quantized* parts = tensor.parts;
  return parts != nullptr && is_float8(tensor.dtype) && is_plain(parts->scales.dtype) && !parts->has_third &&
         parts->scales.size_from_end(0) <= 1 &&
         (parts->scheme.block_rows == 1 || parts->scales.size_from_end(1) <= 1);
}

Matrix scales_of(const Tensor& tensor, Layout layout) {
  return tensor.parts == nullptr ? Matrix{} : matrices_of(tensor.parts->scales, layout);
}

Dtype working_dtype(const Arguments& arguments) {
  const Input plain = first_plain(arguments);
  if (plain != kSinks) return arguments.inputs[plain]->dtype;
  return result_dtype(arguments, arguments.choice(kOutDtype), Dtype::kBfloat16);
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
      .out = matrices_of(out, layouts.queries),
      .q_scales = scales_of(q, layouts.queries),
      .k_scales = scales_of(k, layouts.keys),
      .v_scales = scales_of(*arguments.inputs[kV], layouts.keys)};
  if (arguments.results[1] != nullptr)
    problem.log_sum_exp = matrices_of(*arguments.results[1], layouts.queries, 1);
  if (const Tensor* sinks = arguments.inputs[kSinks])
    problem.sinks = {
        .data = sinks->data, .dtype = sinks->dtype, .batch_strides = {0, sinks->stride_from_end(0)}};
  return problem;
}

}  // namespace ridgeline::attention
