// pointwise: out = function(a, b), where a and b broadcast to out. It is not public. It lets a model's
// activations stay on a device that has no framework of its own.
#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"
#include "ops/axes.h"
#include "ops/gemm/lowering.h"

namespace ridgeline {
namespace {

constexpr InputSpec kInputs[] = {{.name = "a", .kind = ArrayKind::kAny, .may_be_out = true},
                                 {.name = "b", .optional = true, .may_be_out = true}};

// In the order of PointwiseFunction, and from kActivate on in that of ActivationKind.
constexpr std::array<std::string_view, 11> kFunctions = {
    "copy", "add", "sub", "mul", "div", "sigmoid", "tanh", "relu", "gelu", "gelu_tanh", "silu"};
constexpr int kFirstActivation = static_cast<int>(PointwiseFunction::kActivate);

enum Attribute : uint8_t { kFunction, kScalar };
constexpr AttributeSpec kAttributes[] = {AttributeSpec::choice("function", kFunctions),
                                         AttributeSpec::real("scalar")};

constexpr ResultSpec kResults[] = {{.kind = ArrayKind::kAny, .required = true}};

void check(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[0];
  const Tensor& out = *arguments.out();
  check_broadcasts_to("a", a, out.shape);
  if (const Tensor* b = arguments.inputs[1]) check_broadcasts_to("b", *b, out.shape);
  if (arguments.choice<PointwiseFunction>(kFunction) == PointwiseFunction::kCopy && a.dtype == out.dtype)
    return;
  if (!is_plain(a.dtype)) refuse_dtype({"a"}, name_of(a.dtype));
  if (!is_plain(out.dtype)) refuse_dtype({"out"}, name_of(out.dtype));
}

ResultTypes infer(const Arguments& arguments) {
  return {{sizes_of(*arguments.out()), arguments.out()->dtype}};
}

void lower(const Arguments& arguments, Program& program) {
  const int choice = arguments.choice(kFunction);
  PointwiseProblem problem{
      .function = static_cast<PointwiseFunction>(std::min(choice, kFirstActivation)),
      .activation = {static_cast<ActivationKind>(std::max(choice + 1 - kFirstActivation, 0))},
      .scalar = static_cast<float>(arguments.real(kScalar))};
  const std::array tensors = {arguments.out(), arguments.inputs[0], arguments.inputs[1]};
  const std::array matrices = {&problem.out, &problem.a, &problem.b};
  SmallVector<Axis<3>, kMaxRank> given;
  for (int from_end = 0; from_end < tensors[0]->rank(); ++from_end) {
    given.push_back({tensors[0]->size_from_end(from_end), {}});
    for (int i = 0; i < 3; ++i)
      given.back().strides[i] = tensors[i] != nullptr ? tensors[i]->stride_from_end(from_end) : 0;
  }
  // The columns are the axis along which the result's elements lie closest.
  std::ranges::sort(given, {}, [](const Axis<3>& axis) { return std::abs(axis.strides[0]); });
  Axes<3> axes;
  for (const Axis<3>& axis : given) axes.add(axis);
  const Axis<3> columns = axes.take_best([](const Axis<3>& axis) { return 1.0 / std::abs(axis.strides[0]); });
  const Axis<3> rows = axes.take_longest();
  problem.rows = rows.size;
  problem.columns = columns.size;
  axes.for_each_batch([&](const Batch<3>& batch) {
    problem.batch_sizes = batch.sizes();
    for (int i = 0; i < 3; ++i) {
      if (tensors[i] == nullptr) continue;
      *matrices[i] = {tensors[i]->data, tensors[i]->dtype, rows.strides[i], columns.strides[i]};
      batch.place(i, *matrices[i]);
    }
    program.add(problem);
  });
}

const Registered kPointwise({.name = "pointwise",
                             .inputs = kInputs,
                             .attributes = kAttributes,
                             .results = kResults,
                             .check = check,
                             .infer = infer,
                             .lower = lower});

}  // namespace
}  // namespace ridgeline
