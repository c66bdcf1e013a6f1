// Fills, copies and functions of one element at a time.
#include "backend/webgpu/kernels/epilogue.h"
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/rows.h"
#include "backend/webgpu/launch/parts.h"
#include "problem/fill/problem.h"
#include "problem/pointwise/problem.h"

namespace ridgeline::webgpu {
namespace {

View splittable(const View& view) { return view.along(3).split({0, 1, 2, 3}); }

void fill(Recorder& recorder, const FillProblem& problem) {
  // A dispatch covers the rows and three more axes.
  View block{"out", problem.data, problem.dtype, {1, 1, 1, problem.row_length}, {0, 0, 0, 1}};
  for (int axis = 0; axis < std::min(problem.rank, 3); ++axis) {
    block.sizes[2 - axis] = problem.sizes[axis];
    block.strides[2 - axis] = problem.strides[axis];
  }
  for (int64_t row = 0; row < problem.row_count(); row += block.count() / problem.row_length) {
    block.data = problem.row_address(row);
    for_each_part(recorder, {splittable(block).writing()}, [&](const Part& part) {
      Dispatch dispatch(recorder, {"fill", "elements"});
      run_elements(dispatch.array(part.views[0]).word("bits", problem.bits), part.views[0].sizes);
    });
  }
}

void pointwise(Recorder& recorder, const PointwiseProblem& problem) {
  const Extents sizes{problem.batch_sizes.outer, problem.batch_sizes.inner, problem.rows, problem.columns};
  const Views views{splittable(View::of("a", problem.a, sizes)), splittable(View::of("b", problem.b, sizes)),
                    splittable(View::of("out", problem.out, sizes)).writing()};
  if (problem.copies_bits()) return copy(recorder, views[0], views[2]);
  for_each_part(recorder, views, [&](const Part& part) {
    Dispatch dispatch(recorder, {"pointwise", "elements", "activation"});
    for (const View& view : part.views) dispatch.array(view);
    add_activation(dispatch, problem.activation)
        .integer("operation", static_cast<int>(problem.function))
        .real("scalar", problem.scalar);
    run_elements(dispatch, part.views[0].sizes);
  });
}

const Registration<FillProblem> kFill({fill});
const Registration<PointwiseProblem> kPointwise({pointwise});

}  // namespace
}  // namespace ridgeline::webgpu
