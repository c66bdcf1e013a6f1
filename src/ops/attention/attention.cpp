// attention: PyTorch's scaled_dot_product_attention, with a sliding window, soft-capping and sinks.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/attention/operands.h"
#include "ops/axes.h"
#include "ops/gemm/lowering.h"

namespace ridgeline {
namespace {

using attention::kK;
using attention::kQ;
using attention::kV;

constexpr int kMask = attention::kOwnInputs;
constexpr InputSpec kInputs[] = {{.name = "q", .kind = ArrayKind::kOperand, .autocast = true},
                                 {.name = "k", .kind = ArrayKind::kOperand, .autocast = true},
                                 {.name = "v", .kind = ArrayKind::kOperand, .autocast = true},
                                 {.name = "sinks", .optional = true},
                                 {.name = "attn_mask", .kind = ArrayKind::kMask, .optional = true}};

constexpr attention::Layout kLayout = attention::kHeadsFirst;

// The result's shape without its last axis: the broadcast batch axes of q, k and v, then q's heads and
// queries.
Sizes result_rows(const Arguments& arguments) {
  Sizes rows;
  int rank = 0;
  for (const int which : {kQ, kK, kV}) {
    rows = broadcast(rows, sizes_of(*arguments.inputs[which], kLayout.batch));
    rank = std::max(rank, arguments.inputs[which]->rank());
  }
  if (rank > kLayout.head) rows.push_back(size_from_end(*arguments.inputs[kQ], kLayout.head));
  rows.push_back(size_from_end(*arguments.inputs[kQ], kLayout.row));
  return rows;
}

void check_batch_axes(const Arguments& arguments, const Dims& rows) {
  for (const int which : {kQ, kK, kV}) {
    const Tensor& tensor = *arguments.inputs[which];
    if (tensor.rank() < 2)
      fail(Failure::kInvalidValue, kInputs[which].name, " has shape ", tensor.shape,
           ", but must be [..., heads, length, size]");
    for (int axis = kLayout.batch; axis < tensor.rank(); ++axis) {
      if (tensor.size_from_end(axis) == rows[rows.size() - axis] || tensor.size_from_end(axis) == 1) continue;
      fail(Failure::kInvalidValue, kInputs[which].name, " has shape ", tensor.shape,
           ", but its batch axes must broadcast with those of the others; q has shape ",
           arguments.inputs[kQ]->shape);
    }
  }
}

void check_mask(const Arguments& arguments, Dims scores) {
  const Tensor& mask = *arguments.inputs[kMask];
  const Dtype dtype = attention::working_dtype(arguments);
  if (mask.dtype != Dtype::kBool && mask.dtype != Dtype::kFloat32 && mask.dtype != dtype)
    fail(Failure::kInvalidType, "attn_mask is ", name_of(mask.dtype),
         ", but must be bool, float32 or q's dtype, ", name_of(dtype));
  scores.push_back(arguments.inputs[kK]->size_from_end(kLayout.row));
  if (!broadcasts_to(mask, scores))
    fail(Failure::kInvalidValue, "attn_mask has shape ", mask.shape,
         ", but must broadcast to the scores' shape ", scores);
}

void check(const Arguments& arguments) {
  const Dims rows = as_dims(result_rows(arguments));
  check_batch_axes(arguments, rows);
  attention::check_heads(arguments, {kLayout, kLayout}, rows);
  if (arguments.inputs[kMask] != nullptr) check_mask(arguments, rows);
}

ResultTypes infer(const Arguments& arguments) {
  return attention::result_types(arguments, result_rows(arguments));
}

void adapt_c_fields(CFields& fields) {
  attention::adapt_c_fields(fields);
  fields.rename("mask", "attn_mask");
}

enum Array : uint8_t {
  kQueries,
  kKeys,
  kValues,
  kMasks,
  kOut,
  kLogSumExp,
  kQueryScales,
  kKeyScales,
  kArrays
};

Axis<kArrays> axis_at(const Arguments& arguments, int from_end) {
  const auto stride = [&](const Tensor* tensor, int missing_axes = 0) {
    return tensor == nullptr ? 0 : tensor->stride_from_end(from_end - missing_axes);
  };
  const auto scale_stride = [&](const Tensor* tensor) {
    return tensor->parts == nullptr ? 0 : stride(&tensor->parts->scales);
  };
  const auto& inputs = arguments.inputs;
  return {arguments.out()->size_from_end(from_end),
          {stride(inputs[kQ]), stride(inputs[kK]), stride(inputs[kV]), stride(inputs[kMask]),
           stride(arguments.out()), stride(arguments.results[1], 1), scale_stride(inputs[kQ]),
           scale_stride(inputs[kK])}};
}

AttentionProblem placed(AttentionProblem problem, const Batch<kArrays>& batch) {
  const int sharing_heads = problem.heads / problem.kv_heads;
  problem.sequences = static_cast<int>(batch.outer.size);
  problem.heads = static_cast<int>(batch.inner.size);
  problem.kv_heads = problem.heads / sharing_heads;
  batch.place(kQueries, problem.q);
  batch.place(kKeys, problem.k);
  batch.place(kValues, problem.v);
  batch.place(kMasks, problem.mask);
  batch.place(kOut, problem.out);
  batch.place(kLogSumExp, problem.log_sum_exp);
  batch.place(kQueryScales, problem.q_scales);
  batch.place(kKeyScales, problem.k_scales);
  return problem;
}

void lower(const Arguments& given, Program& program) {
  const attention::Operands operands(given, {kLayout, kLayout}, false, program);
  const Arguments& arguments = operands.arguments();
  AttentionProblem problem = attention::problem_of(arguments, {kLayout, kLayout});
  // Keys past the last query's window are never read, whatever they hold.
  problem.keys = std::min(problem.keys, problem.queries + problem.right);
  if (const Tensor* mask = arguments.inputs[kMask]) problem.mask = attention::matrices_of(*mask, kLayout);
  if (arguments.out()->rank() <= kLayout.batch + 1) {
    program.add(problem);
    return;
  }

  // Without grouped-query attention or sinks, the heads are just one more batch axis.
  const bool plain_heads = problem.heads == problem.kv_heads && !problem.sinks.present();
  Axes<kArrays> axes;
  for (int axis = plain_heads ? kLayout.head : kLayout.batch; axis < arguments.out()->rank(); ++axis)
    axes.add(axis_at(arguments, axis));
  const Axis<kArrays> heads = plain_heads ? axes.take_longest() : axis_at(arguments, kLayout.head);
  axes.for_each_batch(heads, [&](const Batch<kArrays>& batch) { program.add(placed(problem, batch)); });
}

const Registered kAttention({.name = "attention",
                             .inputs = kInputs,
                             .attributes = attention::kAttributes,
                             .results = attention::kResults,
                             .check = check,
                             .infer = infer,
                             .lower = lower,
                             .adapt_c_fields = adapt_c_fields});

}  // namespace
}  // namespace ridgeline
