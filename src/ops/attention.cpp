// attention: PyTorch's scaled_dot_product_attention, with a window, a cap and sinks.
#include "core/error.h"
#include "ops/attention_rules.h"
#include "ops/product.h"

namespace ridgeline {
namespace {

using attention::kK;
using attention::kQ;
using attention::kV;

constexpr int kMask = attention::kOwnInputs;
constexpr InputSpec kInputs[] = {{.name = "q"},
                                 {.name = "k"},
                                 {.name = "v"},
                                 {.name = "sinks", .optional = true},
                                 {.name = "attn_mask", .kind = InputKind::kMask, .optional = true}};

constexpr attention::Layout kLayout = attention::kHeadsFirst;

// q's, with the batch axes of all three broadcast together.
Dims broadcast_queries(const Arguments& arguments) {
  Dims shape = arguments.inputs[kQ]->shape;
  for (const int which : {kQ, kK, kV}) {
    const Tensor& tensor = *arguments.inputs[which];
    if (tensor.rank() < 2)
      fail(Failure::kInvalidValue, kInputs[which].name, " has shape ", tensor.shape,
           ", but must be [..., heads, length, size]");
    while (shape.size() < tensor.rank()) shape.insert(0, 1);
    for (int axis = kLayout.batch; axis < tensor.rank(); ++axis) {
      int64_t& size = shape[shape.size() - 1 - axis];
      if (size == 1) size = tensor.size_from_end(axis);
      if (tensor.size_from_end(axis) != size && tensor.size_from_end(axis) != 1)
        fail(Failure::kInvalidValue, kInputs[which].name, " has shape ", tensor.shape,
             ", but its batch axes must broadcast with those of ", shape);
    }
  }
  return shape;
}

void check_mask(const Arguments& arguments, Dims scores) {
  const Tensor& mask = *arguments.inputs[kMask];
  const Dtype dtype = arguments.inputs[kQ]->dtype;
  if (mask.dtype != Dtype::kBool && mask.dtype != Dtype::kFloat32 && mask.dtype != dtype)
    fail(Failure::kInvalidType, "attn_mask is ", name_of(mask.dtype),
         ", but must be bool, float32 or q's dtype, ", name_of(dtype));
  scores.back() = arguments.inputs[kK]->size_from_end(kLayout.row);
  if (!broadcasts_to(mask, scores))
    fail(Failure::kInvalidValue, "attn_mask has shape ", mask.shape,
         ", but must broadcast to the scores' shape ", scores);
}

ResultSpec infer(const Arguments& arguments) {
  const Dims shape = broadcast_queries(arguments);
  ResultSpec result = attention::check_heads(kAttention, arguments, {kLayout, kLayout}, shape);
  if (arguments.inputs[kMask] != nullptr) check_mask(arguments, shape);
  return result;
}

// A problem has the last batch axis. This is the one at the nth index of those before it.
AttentionProblem nth_problem(const Arguments& arguments, AttentionProblem problem, int64_t n) {
  for (int axis = kLayout.batch + 1; axis < arguments.out->rank(); ++axis) {
    const int64_t index = n % arguments.out->size_from_end(axis);
    n /= arguments.out->size_from_end(axis);
    const auto advance = [&](Matrix& matrix, const Tensor* tensor, int missing_axes = 0) {
      if (matrix.present())
        matrix.data += index * tensor->stride_from_end(axis - missing_axes) * size_of(matrix.dtype);
    };
    advance(problem.q, arguments.inputs[kQ]);
    advance(problem.k, arguments.inputs[kK]);
    advance(problem.v, arguments.inputs[kV]);
    advance(problem.mask, arguments.inputs[kMask]);
    advance(problem.out, arguments.out);
    advance(problem.log_sum_exp, arguments.second, 1);
  }
  return problem;
}

void lower(const Arguments& arguments, Program& program) {
  AttentionProblem problem = attention::problem_of(arguments, {kLayout, kLayout});
  // Later keys are never read, whatever they hold.
  problem.keys = std::min(problem.keys, problem.queries + problem.right);
  if (const Tensor* mask = arguments.inputs[kMask]) problem.mask = attention::matrices_of(*mask, kLayout);
  int64_t problems = 1;
  for (int axis = kLayout.batch + 1; axis < arguments.out->rank(); ++axis)
    problems *= arguments.out->size_from_end(axis);
  for (int64_t n = 0; n < problems; ++n) program.add(nth_problem(arguments, problem, n));
}

}  // namespace

constinit const Operation kAttention{"attention", kInputs, attention::kAttributes, infer, lower, "lse"};

}  // namespace ridgeline
