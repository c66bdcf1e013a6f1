// Launches a planned convolution by its route.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/plan/conv/as_gemm.h"
#include "backend/cuda/plan/conv/gpu_plan.h"
#include "backend/cuda/sm90/conv/winograd.h"

namespace ridgeline::gpu {
namespace {

void launch_conv(const Queue& queue, const ConvProblem& problem, const GpuConvPlan& plan,
                 std::byte* workspace) {
  const int sm_limit = plan.gemm.shape.sm_limit;
  if (plan.route == ConvRoute::kFallback) return launch_conv_fallback(queue, problem, sm_limit);
  if (plan.route == ConvRoute::kWideDepthwise) return launch_depthwise_wide(queue, problem, sm_limit);
  if (plan.route == ConvRoute::kDepthwise)
    return (has_channel_vectors(problem) ? launch_depthwise_vectorized : launch_depthwise)(queue, problem,
                                                                                           sm_limit);
  if (plan.route == ConvRoute::kFewChannels) return launch_few_channels(queue, problem, sm_limit);
  if (plan.route == ConvRoute::kWinograd) {
    const paired::Staged staged = paired::stage(problem, workspace);
    launch_unfold(queue, {staged.images.copy}, sm_limit);
    if (staged.transforms) {
      launch_filter_transform(queue,
                              {problem.filters, problem.windows.channels, problem.weight,
                               staged.transformed.data, problem.windows.along_t.filter_size},
                              sm_limit);
    }
    return launch_winograd(queue, problem, staged, plan.winograd);
  }
  const bool implicit = plan.route == ConvRoute::kImplicit;
  const ConvAsGemm lowered = as_gemm(problem, implicit, workspace);
  launch_unfold(queue, lowered.copies, sm_limit);
  launch_unfold(queue, {lowered.residual_copy}, sm_limit);
  if (implicit) {
    launch_implicit_gemm(queue, lowered.gemm, lowered.windows, plan.gemm,
                         workspace + lowered.workspace_bytes);
  } else {
    launch_gemm(queue, lowered.gemm, plan.gemm, workspace + lowered.workspace_bytes);
  }
  launch_unfold(queue, {lowered.result_copy}, sm_limit);
}

const Registration kConvKernel(
    planned_kernel<ConvProblem, GpuConvPlan, plan_gpu_conv, launch_conv>({}, gpu_conv_kernels));

}  // namespace
}  // namespace ridgeline::gpu
