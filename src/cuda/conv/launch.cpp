#include "cuda/conv/launch.h"

#include "cuda/gemm/launch.h"

namespace ridgeline::gpu {

void launch_conv(const Queue& queue, const ConvProblem& problem, const GpuConvPlan& plan,
                 std::byte* workspace) {
  const int sm_limit = plan.gemm.shape.sm_limit;
  if (plan.route == ConvRoute::kFallback) return launch_conv_fallback(queue, problem, sm_limit);
  if (plan.route == ConvRoute::kDepthwise) return launch_depthwise(queue, problem, sm_limit);
  const auto [copies, windows, product] = as_product(problem, plan.route, workspace);
  if (plan.workspace_bytes > 0) launch_unfold(queue, copies, sm_limit);
  if (plan.route == ConvRoute::kImplicit) return launch_implicit_gemm(queue, product, windows, plan.gemm);
  launch_gemm(queue, product, plan.gemm, nullptr);
}

}  // namespace ridgeline::gpu
