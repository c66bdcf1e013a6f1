#include "cuda/backend.h"

#include "cuda/attention/bounds.h"
#include "cuda/attention/launch.h"
#include "cuda/conv/launch.h"
#include "cuda/fill/fill.h"
#include "cuda/gemm/launch.h"
#include "cuda/mlp/launch.h"
#include "cuda/moe/moe.h"
#include "cuda/norm/launch.h"
#include "cuda/quantize/dequantize.h"
#include "cuda/quantize/quantize.h"
#include "cuda/random/launch.h"
#include "cuda/runtime/device.h"
#include "cuda/sum/launch.h"

namespace ridgeline::gpu {
namespace {

class CudaBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override { return describe_devices(); }

  std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                      const Options& options) const override {
    using Kernels = std::vector<KernelEstimate>;
    const auto only_kernel = [&](const auto& norm) {
      return Kernels{{std::string(plan_gpu_norm(norm, properties(device), options).name())}};
    };
    return std::visit(
        Overloaded{
            [&](const GemmProblem& gemm) { return gpu_gemm_kernels(gemm, properties(device), options); },
            [&](const AttentionProblem& attention) {
              return gpu_attention_kernels(attention, properties(device), options);
            },
            [&](const ConvProblem& conv) { return gpu_conv_kernels(conv, properties(device), options); },
            [&](const MlpProblem& mlp) { return gpu_mlp_kernels(mlp, properties(device), options); },
            [&](const RowNormProblem& norm) { return only_kernel(norm); },
            [&](const GroupNormProblem& norm) { return only_kernel(norm); },
            [](const FillProblem&) { return Kernels{{"fill"}}; },
            [](const QuantizeProblem&) { return Kernels{{"quantize"}}; },
            [](const DequantizeProblem&) { return Kernels{{"dequantize"}}; },
            [](const DrawProblem&) { return Kernels{{"random"}}; },
            [](const DrawnSumProblem&) { return Kernels{{"random"}}; },
            [](const SumProblem&) { return Kernels{{"sum"}}; },
            [](const BoundsProblem&) { return Kernels{{"bounds"}}; },
            [](const TransformProblem&) { return Kernels{{"filter transform"}}; },
            [](const RouteProblem&) { return Kernels{{"moe"}}; },
            [](const CombineProblem&) { return Kernels{{"moe"}}; },
            [](const NarrowProblem&) { return Kernels{{"moe"}}; }},
        problem);
  }

  Plan plan(const Problem& problem, int device, const Options& options) const override {
    const Gpu& gpu = properties(device);
    const int sm_limit = usable_sms(gpu, options.num_sms);
    const auto with_workspace = [](const auto& plan) { return Plan(plan, plan.workspace_bytes); };
    return std::visit(
        Overloaded{
            [&](const GemmProblem& it) { return with_workspace(plan_gpu_gemm(it, gpu, options)); },
            [&](const AttentionProblem& it) { return with_workspace(plan_gpu_attention(it, gpu, options)); },
            [&](const ConvProblem& it) { return with_workspace(plan_gpu_conv(it, gpu, options)); },
            [&](const MlpProblem& it) { return Plan(plan_gpu_mlp(it, gpu, options)); },
            [&](const RowNormProblem& it) { return Plan(plan_gpu_norm(it, gpu, options)); },
            [&](const GroupNormProblem& it) { return with_workspace(plan_gpu_norm(it, gpu, options)); },
            [&](const QuantizeProblem& it) { return with_workspace(plan_gpu_quantize(it, sm_limit)); },
            [&](const DrawProblem& it) { return Plan(plan_gpu_draws(it, gpu, sm_limit)); },
            [&](const DrawnSumProblem& it) { return with_workspace(plan_gpu_draws(it, gpu, sm_limit)); },
            [&](const auto& /*other*/) { return Plan(sm_limit); }},
        problem);
  }

  bool quantizes_result(const GemmProblem& problem, int device, const Options& options) const override {
    return gpu_gemm_quantizes_result(problem, properties(device), options);
  }

  bool fuses(const MlpProblem& problem, int device, const Options& options) const override {
    return gpu_fuses_mlp(problem, properties(device), options);
  }

  void launch(const Problem& problem, const Plan& plan, int device, void* stream,
              std::byte* workspace) const override {
    const DeviceScope scope(device);
    const Queue queue{device, properties(device), static_cast<cudaStream_t>(stream)};
    std::visit(
        Overloaded{
            [&](const GemmProblem& gemm) { launch_gemm(queue, gemm, plan.choice<GpuGemmPlan>(), workspace); },
            [&](const FillProblem& fill) { launch_fill(queue, fill, plan.choice<int>()); },
            [&](const QuantizeProblem& quantize) {
              launch_quantize(queue, quantize, plan.choice<GpuQuantizePlan>(), workspace);
            },
            [&](const DequantizeProblem& dequantize) {
              launch_dequantize(queue, dequantize, plan.choice<int>());
            },
            [&](const RouteProblem& route) { launch_route(queue, route, plan.choice<int>()); },
            [&](const CombineProblem& combine) { launch_combine(queue, combine, plan.choice<int>()); },
            [&](const NarrowProblem& narrow) { launch_narrow(queue, narrow, plan.choice<int>()); },
            [&](const AttentionProblem& attention) {
              launch_attention(queue, attention, plan.choice<GpuAttentionPlan>(), workspace);
            },
            [&](const ConvProblem& conv) { launch_conv(queue, conv, plan.choice<GpuConvPlan>(), workspace); },
            [&](const TransformProblem& transform) {
              launch_filter_transform(queue, transform, plan.choice<int>());
            },
            [&](const MlpProblem& mlp) { launch_mlp(queue, mlp, plan.choice<GpuMlpPlan>()); },
            [&](const RowNormProblem& norm) { launch_row_norm(queue, norm, plan.choice<GpuRowNormPlan>()); },
            [&](const GroupNormProblem& norm) {
              launch_group_norm(queue, norm, plan.choice<GpuGroupNormPlan>(), workspace);
            },
            [&](const DrawProblem& draw) { launch_draw(queue, draw, plan.choice<GpuDrawPlan>()); },
            [&](const DrawnSumProblem& sum) {
              launch_drawn_sum(queue, sum, plan.choice<GpuDrawPlan>(), workspace);
            },
            [&](const SumProblem& sum) { launch_sum(queue, sum, plan.choice<int>()); },
            [&](const BoundsProblem& bounds) { launch_clamp_bounds(queue, bounds); }},
        problem);
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace ridgeline::gpu
