#include "backend/webgpu/kernels/gemm.h"

#include "backend/webgpu/kernels/gemm_launch.h"
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/launch/parts.h"

namespace ridgeline::webgpu {
namespace {

enum Axis : uint8_t { kOuter, kInner, kM, kN };

// The gate's and the up projection's halves of an array become its outer axis.
View with_both_halves(View gate, const std::byte* up) {
  gate.sizes[0] = 2;
  gate.strides[0] = (up - gate.data) / size_of(gate.dtype);
  gate.split_with[0] = -1;
  return gate;
}

Views views_of(const GemmProblem& problem) {
  const auto [outer, inner] = problem.batch_sizes;
  const auto like_result = [&, sizes = Extents{outer, inner, problem.m, problem.n}](const char* name,
                                                                                    const Matrix& matrix) {
    return View::of(name, matrix, sizes).split({kOuter, kInner, kM, kN});
  };
  View b = View::of("the second operand", problem.b.values, {outer, inner, problem.n, problem.k})
               .split({kOuter, kInner, kN, -1});
  View bias = like_result("bias", problem.epilogue.bias);
  if (problem.gated()) {
    b = with_both_halves(b, problem.b_up.values.data);
    bias = with_both_halves(bias, problem.epilogue.bias_up.data);
  }
  return {View::of("the first operand", problem.a.values, {outer, inner, problem.m, problem.k})
              .split({kOuter, kInner, kM, -1}),
          b, bias, like_result("residual", problem.epilogue.residual),
          like_result("out", problem.out).writing()};
}

Gemm gemm_of(const Views& views, const GemmProblem& problem) {
  return matmul_of(views[0], views[1], views[2], views[3], views[4], problem.epilogue);
}

std::vector<KernelEstimate> kernels(Recorder& recorder, const GemmProblem& problem) {
  return gemm_kernels(recorder, gemm_of(views_of(problem), problem));
}

bool supports(const GemmProblem& problem) { return !problem.quantized() && !problem.groups.present(); }

const Registration<GemmProblem> kGemm({run_gemm, kernels, supports});

}  // namespace

void run_gemm(Recorder& recorder, const GemmProblem& problem) {
  for_each_part(recorder, views_of(problem),
                [&](const Part& part) { launch_gemm(recorder, gemm_of(part.views, problem)); });
}

}  // namespace ridgeline::webgpu
