#include "ops/product.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "ops/program.h"

namespace ridgeline {
namespace {

// An axis of the result other than N, with each array's stride along it.
struct Axis {
  int64_t size;
  int64_t a;
  int64_t b;
  int64_t out;
  int64_t residual;

  bool continues_into(const Axis& outer) const {
    return outer.a == a * size && outer.b == b * size && outer.out == out * size &&
           outer.residual == residual * size;
  }
};

using Axes = SmallVector<Axis, kMaxRank + 2>;
constexpr Axis kUnitAxis{1, 0, 0, 0, 0};

// A vector operand is a matrix of one row, whose axis the result gets back.
void restore_vector_axes(Product& product) {
  for (Tensor* result : {&product.out, &product.residual}) {
    if (product.b.rank() == 1) result->insert_unit_axis(result->rank());
    if (product.a.rank() == 1 && result->rank() > 0) result->insert_unit_axis(result->rank() - 1);
  }
}

// M and the batch axes, innermost first, with neighbours merged wherever every array allows it. M is simply
// an axis along which b is broadcast, so [batch, length, K] against one weight becomes one tall matrix.
Axes merged_axes(const Product& product) {
  Axes axes;
  for (int from_end = 1; from_end < product.out.rank(); ++from_end) {
    const Axis axis{.size = product.out.size_from_end(from_end),
                    .a = product.a.stride_from_end(from_end),
                    .b = from_end == 1 ? 0 : product.b.stride_from_end(from_end),
                    .out = product.out.stride_from_end(from_end),
                    .residual = product.residual.stride_from_end(from_end)};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().continues_into(axis)) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

template <class Score>
Axis take_best(Axes& axes, Score score) {
  const auto* best = std::ranges::max_element(axes, {}, score);
  return best == axes.end() || score(*best) == 0 ? kUnitAxis
                                                 : axes.remove(static_cast<int>(best - axes.begin()));
}

// A residual that is the same along rows or columns is read once a tile, as a bias, not once an element.
void turn_broadcast_residual_into_bias(Epilogue& epilogue) {
  const Matrix& residual = epilogue.residual;
  const bool broadcast = residual.present() && (residual.row_stride == 0 || residual.column_stride == 0);
  if (!broadcast || epilogue.bias.present() || epilogue.activation.kind != ActivationKind::kNone) return;
  epilogue.bias = std::exchange(epilogue.residual, {});
  epilogue.bias_scale = epilogue.residual_scale;
}

// Kernels write rows fastest, so a column-major result is computed as its transpose.
void prefer_row_major_result(GemmProblem& problem) {
  if (problem.gated() || problem.out.row_stride != 1 || problem.n == 1) return;
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  for (Matrix* matrix : {&problem.out, &problem.epilogue.bias, &problem.epilogue.residual}) {
    *matrix = matrix->transposed();
  }
}

GemmProblem make_problem(const Product& product, const Axis& rows, const Axis& outer, const Axis& inner,
                         const Axis& offset) {
  const auto matrix = [&](const Tensor& tensor, int64_t Axis::* stride) {
    return Matrix{tensor.data + offset.*stride * size_of(tensor.dtype),
                  tensor.dtype,
                  rows.*stride,
                  tensor.stride_from_end(0),
                  {outer.*stride, inner.*stride}};
  };
  GemmProblem problem{.m = rows.size,
                      .n = product.out.size_from_end(0),
                      .k = product.a.size_from_end(0),
                      .batch_sizes = {outer.size, inner.size},
                      .a = {matrix(product.a, &Axis::a)},
                      .b = {matrix(product.b, &Axis::b)},
                      .out = matrix(product.out, &Axis::out),
                      .epilogue = product.epilogue};
  problem.b.values.row_stride = product.b.stride_from_end(1);
  if (problem.gated()) {
    problem.b_up = problem.b;
    problem.b_up.values.data += product.b_up - product.b.data;
  }
  problem.epilogue.residual = matrix(product.residual, &Axis::residual);
  turn_broadcast_residual_into_bias(problem.epilogue);
  prefer_row_major_result(problem);
  return problem;
}

}  // namespace

Dtype result_dtype(const Arguments& arguments, int out_dtype_choice, Dtype operands) {
  if (out_dtype_choice > 0) return static_cast<Dtype>(out_dtype_choice - 1);
  return arguments.out != nullptr ? arguments.out->dtype : operands;
}

void check_same_dtype(std::string_view name, const Tensor& tensor, std::string_view other_name,
                      const Tensor& other) {
  if (tensor.dtype == other.dtype) return;
  fail(Failure::kInvalidType, name, " is ", name_of(tensor.dtype), ", but must be ", name_of(other.dtype),
       " like ", other_name);
}

void check_broadcasts_to(std::string_view name, const Tensor& tensor, const Dims& result_shape) {
  bool fits = tensor.rank() <= result_shape.size();
  for (int axis = 0; fits && axis < tensor.rank(); ++axis) {
    const int64_t size = tensor.size_from_end(axis);
    fits = size == 1 || size == result_shape[result_shape.size() - 1 - axis];
  }
  if (fits) return;
  fail(Failure::kInvalidValue, name, " has shape ", tensor.shape,
       ", but must broadcast to the result's shape ", result_shape);
}

void lower_product(Product& product, Program& program) {
  restore_vector_axes(product);
  Axes axes = merged_axes(product);
  // The longest axis that shares b makes the fullest tiles, unless another is the contiguous one of a or out.
  const Axis rows = take_best(axes, [](const Axis& axis) -> int64_t {
    if (axis.b != 0) return 0;
    return axis.a == 1 || axis.out == 1 ? std::numeric_limits<int64_t>::max() : axis.size;
  });
  const auto by_size = [](const Axis& axis) { return axis.size; };
  const Axis inner = take_best(axes, by_size);
  const Axis outer = take_best(axes, by_size);

  int64_t launches = 1;
  for (const Axis& axis : axes) launches *= axis.size;
  for (int64_t launch = 0; launch < launches; ++launch) {
    Axis offset = kUnitAxis;
    int64_t rest = launch;
    for (const Axis& axis : axes) {
      for (const auto stride : {&Axis::a, &Axis::b, &Axis::out, &Axis::residual}) {
        offset.*stride += rest % axis.size * axis.*stride;
      }
      rest /= axis.size;
    }
    program.add(make_problem(product, rows, outer, inner, offset));
  }
}

}  // namespace ridgeline
