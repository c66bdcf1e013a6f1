#include "backend/webgpu/launch/parts.h"

#include <cstdlib>
#include <vector>

#include "backend/webgpu/launch/dispatch.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

// The view's axis that spans the most memory among those that may be split, or -1.
int widest_axis(const View& view) {
  int widest = -1;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (view.split_with[axis] < 0 || view.reach(axis) == 0) continue;
    if (widest < 0 || std::abs(view.reach(axis)) > std::abs(view.reach(widest))) widest = axis;
  }
  return widest;
}

// Halves the parts until `size_of_view` is within the limit for every view, and runs them in order.
void halve_until(const Part& whole, int64_t (View::*size_of_view)() const, int64_t limit,
                 const std::function<void(const Part&)>& run) {
  std::vector<Part> stack{whole};
  while (!stack.empty()) {
    const Part part = stack.back();
    stack.pop_back();
    const View& largest = *std::ranges::max_element(part.views, {}, size_of_view);
    if ((largest.*size_of_view)() <= limit) {
      run(part);
      continue;
    }
    const int widest = widest_axis(largest);
    if (widest < 0) {
      fail(Failure::kUnsupportedDevice, "one kernel needs ", (largest.*size_of_view)(), " bytes of ",
           largest.name, " at once, but the WebGPU device binds at most ", limit);
    }
    const int problem_axis = largest.split_with[widest];
    const int64_t size = largest.sizes[widest];
    // A multiple of 8 keeps the second half aligned for vector accesses.
    const int64_t half = size > 16 ? round_up(size / 2, 8) : size / 2;
    for (const auto& [first, count] : {std::pair(half, size - half), std::pair(int64_t{0}, half)}) {
      Part& piece = stack.emplace_back(part);
      piece.first[problem_axis] += first;
      for (View& view : piece.views) {
        for (int axis = 0; axis < kAxes; ++axis) {
          if (view.split_with[axis] == problem_axis) view = view.sliced(axis, first, count);
        }
      }
    }
  }
}

// The same view with one element along each broadcast axis.
View without_repeats(View view) {
  for (int axis = 0; axis < kAxes; ++axis) view.sizes[axis] = view.strides[axis] == 0 ? 1 : view.sizes[axis];
  return view;
}

void run_through_dense_copies(Recorder& recorder, const Part& part,
                              const std::function<void(const Part&)>& run) {
  const Recorder::Scope scope(recorder);
  Part staged = part;
  for (View& view : staged.views) {
    if (view.span_bytes() <= recorder.most_bytes()) continue;
    const View dense = recorder.temporary(view.name, view.dtype, without_repeats(view).sizes);
    // A result is copied in too, in case the kernel leaves some of it as it was.
    copy(recorder, without_repeats(view), dense);
    view.data = dense.data;
    for (int axis = 0; axis < kAxes; ++axis)
      view.strides[axis] = view.strides[axis] == 0 ? 0 : dense.strides[axis];
  }
  run(staged);
  for (int i = 0; i < part.views.size(); ++i) {
    if (const View& view = part.views[i]; view.written && view.span_bytes() > recorder.most_bytes())
      copy(recorder, without_repeats(staged.views[i]), without_repeats(view));
  }
}

}  // namespace

void for_each_part(Recorder& recorder, const Views& views, const std::function<void(const Part&)>& run) {
  const auto run_in_scope = [&](const Part& part) {
    const Recorder::Scope scope(recorder);
    run(part);
  };
  if (std::ranges::all_of(views,
                          [&](const View& view) { return view.span_bytes() <= recorder.most_bytes(); }))
    return run_in_scope({views});
  halve_until({views}, &View::dense_bytes, recorder.most_bytes(),
              [&](const Part& part) { run_through_dense_copies(recorder, part, run_in_scope); });
}

void copy(Recorder& recorder, const View& from, const View& to) {
  const Views views{from.named("x").writing(false).along(3).split({0, 1, 2, 3}),
                    to.named("out").writing().along(3).split({0, 1, 2, 3})};
  halve_until({views}, &View::span_bytes, recorder.most_bytes(), [&](const Part& part) {
    const Extents& sizes = part.views[1].sizes;
    Dispatch(recorder, {"copy", "elements"})
        .array(part.views[0])
        .array(part.views[1])
        .integer("inner", sizes[1])
        .integer("rows", sizes[2])
        .integer("columns", sizes[3])
        .run_items(sizes[0] * sizes[1] * sizes[2] * ceil_div(sizes[3], 4));
  });
}

}  // namespace ridgeline::webgpu
