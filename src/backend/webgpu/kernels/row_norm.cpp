// Layer norm, RMS norm and softmax.
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/rows.h"
#include "backend/webgpu/launch/parts.h"
#include "problem/norm/problem.h"

namespace ridgeline::webgpu {
namespace {

View rows_of(const char* name, const Matrix& matrix, const Extents& sizes) {
  return View::of(name, matrix, sizes).along(3).split({0, 1, 2, -1});
}

void run_norm(Recorder& recorder, const RowNormProblem& problem) {
  const Extents sizes{problem.batch_sizes.outer, problem.batch_sizes.inner, problem.rows, problem.columns};
  const View x = rows_of("x", problem.x, sizes);
  const View out = rows_of("out", problem.out, sizes).writing();
  if (problem.statistic == RowStatistic::kNone) return copy(recorder, x, out);
  const Views views{x,
                    out,
                    rows_of("residual", problem.residual, sizes),
                    rows_of("sum", problem.sum, sizes).writing(),
                    View::of("weight", problem.weight, {1, 1, 1, problem.columns}).along(3),
                    View::of("bias", problem.bias, {1, 1, 1, problem.columns}).along(3)};
  for_each_part(recorder, views, [&](const Part& part) {
    Dispatch dispatch(recorder, {"row_norm", "rows"});
    for (const View& view : part.views) dispatch.array(view);
    dispatch.constant("CENTRED", problem.statistic == RowStatistic::kVariance ? 1 : 0)
        .real("epsilon", problem.epsilon)
        .real("weight_offset", problem.weight_offset);
    run_rows(dispatch, part.views[0].sizes);
  });
}

void run_softmax(Recorder& recorder, const SoftmaxProblem& problem) {
  const Extents sizes{problem.batch_sizes.outer, problem.batch_sizes.inner, problem.rows, problem.columns};
  for_each_part(recorder, {rows_of("x", problem.x, sizes), rows_of("out", problem.out, sizes).writing()},
                [&](const Part& part) {
                  Dispatch dispatch(recorder, {"softmax", "rows"});
                  run_rows(dispatch.array(part.views[0]).array(part.views[1]), part.views[0].sizes, 32);
                });
}

const Registration<RowNormProblem> kRowNorm({run_norm});
const Registration<SoftmaxProblem> kSoftmax({run_softmax});

}  // namespace
}  // namespace ridgeline::webgpu
