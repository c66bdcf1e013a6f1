// Layer norm, RMS norm and softmax.
#include "backend/webgpu/kernels/epilogue.h"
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
  if (problem.statistic == RowStatistic::kNone && !problem.weight.present()) return copy(recorder, x, out);
  const Views views{x,
                    out,
                    rows_of("residual", problem.residual, sizes),
                    rows_of("sum", problem.sum, sizes).writing(),
                    rows_of("weight", problem.weight, sizes),
                    rows_of("bias", problem.bias, sizes)};
  for_each_part(recorder, views, [&](const Part& part) {
    Dispatch dispatch(recorder, {"row_norm", "rows", "activation"});
    for (const View& view : part.views) dispatch.array(view);
    add_activation(dispatch, problem.activation)
        .constant("CENTRED", problem.statistic == RowStatistic::kVariance ? 1 : 0)
        .integer("normalises", problem.statistic == RowStatistic::kNone ? 0 : 1)
        .real("least_variance", problem.least_variance)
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
