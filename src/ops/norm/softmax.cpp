// softmax: over the last axis. Like `pointwise`, it is not public.
#include "dispatch/program.h"
#include "ops/axes.h"

namespace ridgeline {
namespace {

constexpr InputSpec kInputs[] = {{.name = "x", .may_be_out = true}};

ResultTypes infer(const Arguments& arguments) {
  return {{sizes_of(*arguments.inputs[0]), arguments.inputs[0]->dtype}};
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor& x = *arguments.inputs[0];
  const Tensor& out = *arguments.out();
  Axes<2> axes;
  for (int from_end = 1; from_end < x.rank(); ++from_end)
    axes.add({x.size_from_end(from_end), {x.stride_from_end(from_end), out.stride_from_end(from_end)}});
  const Axis<2> rows = axes.take_longest();
  axes.for_each_batch([&](const Batch<2>& batch) {
    SoftmaxProblem problem{.rows = rows.size,
                           .columns = x.size_from_end(0),
                           .batch_sizes = batch.sizes(),
                           .x = {x.data, x.dtype, rows.strides[0], x.stride_from_end(0)},
                           .out = {out.data, out.dtype, rows.strides[1], out.stride_from_end(0)}};
    batch.place(0, problem.x);
    batch.place(1, problem.out);
    program.add(problem);
  });
}

const Registered kSoftmax(
    {.name = "softmax", .inputs = kInputs, .attributes = {}, .infer = infer, .lower = lower});

}  // namespace
}  // namespace ridgeline
