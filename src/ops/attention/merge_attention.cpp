// merge_attention: attention over two sets of keys, from the result and the log-sum-exp over each.
#include "core/error.h"
#include "ops/attention/attention_rules.h"
#include "ops/axes.h"
#include "ops/gemm/grouped_lowering.h"

namespace ridgeline {
namespace {

enum Array : uint8_t { kA, kALse, kB, kBLse, kOut, kLse, kArrays };
constexpr InputSpec kInputs[] = {{.name = "a", .may_be_out = true},
                                 {.name = "a_lse"},
                                 {.name = "b", .may_be_out = true},
                                 {.name = "b_lse"}};
constexpr AttributeSpec kAttributes[] = {AttributeSpec::choice("out_dtype", kOutDtypeChoices)};

void check(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[kA];
  if (a.rank() == 0 || a.shape.back() == 0)
    fail(Failure::kInvalidValue, "a has shape ", a.shape,
         ", but must be [..., head_dim], with a head_dim above 0");
  check_shape("b", *arguments.inputs[kB], a.shape);
  for (const int which : {kALse, kBLse})
    check_shape(kInputs[which].name, *arguments.inputs[which], as_dims(sizes_of(a, 1)));
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[kA];
  return {{.shape = sizes_of(a),
           .dtype = result_dtype(arguments, arguments.choice(0), a.dtype),
           .order = attention::order_following(a, a.rank())},
          {sizes_of(a, 1), Dtype::kFloat32}};
}

void lower(const Arguments& arguments, Program& program) {
  const auto tensor = [&](int array) -> const Tensor& {
    return array < kOut ? *arguments.inputs[array] : *arguments.results[array - kOut];
  };
  const auto is_lse = [](int array) { return array % 2 == 1; };
  Axes<kArrays> axes;
  for (int from_end = 1; from_end < tensor(kOut).rank(); ++from_end) {
    Axis<kArrays> axis{tensor(kOut).size_from_end(from_end), {}};
    for (int array = 0; array < kArrays; ++array)
      axis.strides[array] = tensor(array).stride_from_end(from_end - (is_lse(array) ? 1 : 0));
    axes.add(axis);
  }
  const Axis<kArrays> rows = axes.take_longest();
  axes.for_each_batch([&](const Batch<kArrays>& batch) {
    const auto matrix = [&](int array) {
      Matrix found{tensor(array).data, tensor(array).dtype, rows.strides[array],
                   is_lse(array) ? 0 : tensor(array).stride_from_end(0)};
      batch.place(array, found);
      return found;
    };
    program.add(MergeProblem{rows.size,
                             tensor(kOut).shape.back(),
                             batch.sizes(),
                             {matrix(kA), matrix(kB)},
                             {matrix(kALse), matrix(kBLse)},
                             matrix(kOut),
                             matrix(kLse)});
  });
}

const Registered kMergeAttention({.name = "merge_attention",
                                  .inputs = kInputs,
                                  .attributes = kAttributes,
                                  .results = attention::kResults,
                                  .check = check,
                                  .infer = infer,
                                  .lower = lower});

}  // namespace
}  // namespace ridgeline
