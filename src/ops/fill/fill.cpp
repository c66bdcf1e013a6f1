// fill: out[...] = value.
#include <algorithm>
#include <cstdlib>

#include "dispatch/program.h"

namespace ridgeline {
namespace {

constexpr InputSpec kInputs[] = {{.name = "out", .written = true}};
constexpr AttributeSpec kAttributes[] = {AttributeSpec::real("value")};

void lower(const Arguments& arguments, Program& program) {
  const Tensor& out = *arguments.inputs[0];
  FillProblem problem{.data = out.data,
                      .dtype = out.dtype,
                      .bits = round_to(static_cast<float>(arguments.real(0)), out.dtype)};
  struct Axis {
    int64_t size;
    int64_t stride;
  };
  SmallVector<Axis, kMaxRank> axes;
  for (int axis = 0; axis < out.rank(); ++axis) {
    if (out.shape[axis] == 1) continue;
    if (out.strides[axis] < 0) problem.data += (out.shape[axis] - 1) * out.strides[axis] * size_of(out.dtype);
    axes.push_back({out.shape[axis], std::abs(out.strides[axis])});
  }
  std::ranges::sort(axes, {}, &Axis::stride);
  for (const Axis& axis : axes) {
    if (axis.stride == problem.row_length) {
      problem.row_length *= axis.size;
    } else {
      problem.sizes[problem.rank] = axis.size;
      problem.strides[problem.rank++] = axis.stride;
    }
  }
  program.add(problem);
}

const Registered kFill(
    {.name = "fill", .inputs = kInputs, .attributes = kAttributes, .results = {}, .lower = lower});

}  // namespace
}  // namespace ridgeline
