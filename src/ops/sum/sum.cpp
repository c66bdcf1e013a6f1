// sum: over one axis or all. A long axis is reduced in chunks, and a later problem adds up the partial sums.
#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "dispatch/c_fields.h"
#include "dispatch/program.h"
#include "ops/axes.h"

namespace ridgeline {
namespace {

constexpr InputSpec kInputs[] = {{.name = "x", .kind = ArrayKind::kReal}};

constexpr std::array<std::string_view, 5> kOutDtypes = {"auto", "float16", "bfloat16", "float32", "float64"};

// An empty list of axes means all of them.
enum Attribute : uint8_t { kAxis, kOutDtype };
constexpr AttributeSpec kAttributes[] = {AttributeSpec::integers("axis"),
                                         AttributeSpec::choice("out_dtype", kOutDtypes)};

constexpr ResultSpec kResults[] = {{.kind = ArrayKind::kReal}};

// Chunks are short enough that there are enough of them to fill a GPU, and long enough that their partial
// sums cause little memory traffic. The first length is for a reduction along the axis with the smallest
// stride, and the second for one across it.
constexpr int64_t kChunkAlong = 16384;
constexpr int64_t kChunkAcross = 512;

bool takes_every_axis(const Arguments& arguments) { return arguments.integers(kAxis).empty(); }

int axis_of(const Arguments& arguments) {
  const int rank = arguments.inputs[0]->rank();
  if (arguments.integers(kAxis).size() > 1)
    fail(Failure::kInvalidValue, "axis lists several axes, but may have only one");
  const int64_t axis = arguments.integers(kAxis)[0];
  if (axis < -rank || axis >= rank)
    fail(Failure::kInvalidValue, "axis is ", axis, ", but x has shape ", arguments.inputs[0]->shape);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[0];
  Sizes shape;
  if (!takes_every_axis(arguments)) {
    shape = sizes_of(x);
    shape.remove(axis_of(arguments));
  }
  const int choice = arguments.choice(kOutDtype);
  const bool wide = kOutDtypes[choice] == name_of(Dtype::kFloat64);
  return {{shape, wide ? Dtype::kFloat64 : result_dtype(arguments, choice, x.dtype)}};
}

void adapt_c_fields(CFields& fields) {
  const auto axis = fields.take<int64_t>("axis");
  fields.add("axis", axis == RL_EVERY_AXIS ? Integers() : Integers{axis});
}

// Returns the axis other than `axis` along which x has its smallest nonzero stride, or -1 if there is none.
int closest_other_axis(const Tensor& x, int axis) {
  int closest = -1;
  for (int other = 0; other < x.rank(); ++other) {
    if (other == axis || x.shape[other] == 1 || x.strides[other] == 0) continue;
    if (closest < 0 || std::abs(x.strides[other]) < std::abs(x.strides[closest])) closest = other;
  }
  return closest;
}

bool goes_across(const Tensor& x, int axis) {
  const int other = closest_other_axis(x, axis);
  return other >= 0 && std::abs(x.strides[other]) < std::abs(x.strides[axis]);
}

int64_t chunk_length(const Tensor& x, int axis) {
  return std::clamp<int64_t>(x.shape[axis], 1, goes_across(x, axis) ? kChunkAcross : kChunkAlong);
}

// `out` has x's axes, and one element along `axis` for each chunk.
void add_chunks(const Tensor& x, int axis, const Tensor& out, Program& program) {
  const int x_bytes = size_of(x.dtype);
  const int out_bytes = size_of(out.dtype);
  SmallVector<Axis<2>, kMaxRank> kept;
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis)
      kept.push_back({x.shape[other], {x.strides[other] * x_bytes, out.strides[other] * out_bytes}});
  }
  std::ranges::sort(kept, {}, [](const Axis<2>& each) { return std::abs(each.strides[0]); });
  Axes<2> axes;
  for (const Axis<2>& each : kept) axes.add(each);
  const Axis<2> lanes = axes.take_best(
      [](const Axis<2>& each) { return each.strides[0] == 0 ? 0 : 1.0 / std::abs(each.strides[0]); });
  const auto converted = [](const Axis<2>& each) {
    return SumAxis{each.size, each.strides[0], each.strides[1]};
  };
  const int64_t step = x.strides[axis] * x_bytes;
  const int64_t chunk = chunk_length(x, axis);
  axes.for_each_batch([&](const Batch<2>& batch) {
    program.add(SumProblem{.x = x.empty() ? nullptr : x.data + batch.offsets[0],
                           .out = out.data + batch.offsets[1],
                           .dtype = x.dtype,
                           .out_dtype = out.dtype,
                           .across = goes_across(x, axis),
                           .length = x.shape[axis],
                           .step = step,
                           .chunk_length = chunk,
                           .lanes = converted(lanes),
                           .chunks = {out.shape[axis], chunk * step, out.strides[axis] * out_bytes},
                           .inner = converted(batch.inner),
                           .outer = converted(batch.outer)});
  });
}

// Adds up chunks of the axis until it fits in one chunk, or with `whole` until it has one element.
Tensor shortened(Tensor x, int axis, bool whole, Program& program) {
  while (x.shape[axis] > (whole ? 1 : chunk_length(x, axis))) {
    Dims shape = x.shape;
    shape[axis] = ceil_div(shape[axis], chunk_length(x, axis));
    const Tensor sums = program.temporary(shape, Dtype::kFloat64);
    add_chunks(x, axis, sums, program);
    x = sums;
  }
  return x;
}

// Views the same elements with as few axes as possible, but at least one. The longest axis comes first.
Tensor merged(const Tensor& x) {
  Tensor flat{.data = x.data, .dtype = x.dtype, .device = x.device};
  SmallVector<Axis<1>, kMaxRank> given;
  for (int axis = 0; axis < x.rank() && !x.empty(); ++axis) {
    if (x.strides[axis] < 0) flat.data += (x.shape[axis] - 1) * x.strides[axis] * size_of(x.dtype);
    given.push_back({x.shape[axis], {std::abs(x.strides[axis])}});
  }
  std::ranges::sort(given, {}, [](const Axis<1>& axis) { return axis.strides[0]; });
  Axes<1> axes;
  for (const Axis<1>& axis : given) axes.add(axis);
  const auto longest = [&] { return axes.take_best([](const Axis<1>& axis) { return axis.size; }); };
  for (Axis<1> axis = longest(); axis.size > 1 || flat.shape.empty(); axis = longest()) {
    flat.shape.push_back(x.empty() ? 0 : axis.size);
    flat.strides.push_back(axis.strides[0]);
  }
  return flat;
}

void lower(const Arguments& arguments, Program& program) {
  Tensor x = *arguments.inputs[0];
  Tensor out = *arguments.out();
  int axis = 0;
  if (takes_every_axis(arguments)) {
    x = merged(x);
    for (; axis < x.rank() - 1; ++axis) {
      x = shortened(x, axis, true, program);
      out.insert_unit_axis(0);
    }
  } else {
    axis = axis_of(arguments);
  }
  out.insert_unit_axis(axis);
  add_chunks(shortened(x, axis, false, program), axis, out, program);
}

const Registered kSum({.name = "sum",
                       .inputs = kInputs,
                       .attributes = kAttributes,
                       .results = kResults,
                       .infer = infer,
                       .lower = lower,
                       .adapt_c_fields = adapt_c_fields});

}  // namespace
}  // namespace ridgeline
