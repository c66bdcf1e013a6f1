// fill: out[...] = value.
#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "dispatch/program.h"

namespace ridgeline {
namespace {

constexpr AttributeSpec kAttributes[] = {{"value"}};

ResultSpec infer(const Arguments& arguments) {
  if (arguments.out == nullptr) fail(Failure::kInvalidType, "out is missing, but must be an array");
  return {arguments.out->shape, arguments.out->dtype, arguments.out->device};
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor& out = *arguments.out;
  FillProblem problem{.data = out.data,
                      .dtype = out.dtype,
                      .bits = round_to(static_cast<float>(arguments.attributes[0].number), out.dtype)};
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
    if (axis.stride == problem.run_length) {
      problem.run_length *= axis.size;
    } else {
      problem.sizes[problem.rank] = axis.size;
      problem.strides[problem.rank++] = axis.stride;
    }
  }
  program.add(problem);
}

}  // namespace

constinit const Operation kFill{"fill", {}, kAttributes, infer, lower};

}  // namespace ridgeline
