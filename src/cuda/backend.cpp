#include "cuda/backend.h"

#include "cuda/attention/bounds.h"
#include "cuda/attention/launch.h"
#include "cuda/fill/fill.h"
#include "cuda/gemm/launch.h"
#include "cuda/moe/moe.h"
#include "cuda/quantize/dequantize.h"
#include "cuda/quantize/quantize.h"
#include "cuda/runtime/device.h"

namespace ridgeline::gpu {
namespace {

class CudaBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override { return describe_devices(); }

  std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                      const Options& options) const override {
    using Kernels = std::vector<KernelEstimate>;
    return std::visit(Overloaded{[&](const GemmProblem& gemm) {
                                   return gpu_gemm_kernels(gemm, properties(device), options);
                                 },
                                 [&](const AttentionProblem& attention) {
                                   return gpu_attention_kernels(attention, properties(device), options);
                                 },
                                 [](const FillProblem&) { return Kernels{{"fill"}}; },
                                 [](const QuantizeProblem&) { return Kernels{{"quantize"}}; },
                                 [](const DequantizeProblem&) { return Kernels{{"dequantize"}}; },
                                 [](const auto& /*step of moe*/) { return Kernels{{"moe"}}; }},
                      problem);
  }

  Plan plan(const Problem& problem, int device, const Options& options) const override {
    const Gpu& gpu = properties(device);
    if (const auto* gemm = std::get_if<GemmProblem>(&problem)) {
      const GpuGemmPlan plan = plan_gpu_gemm(*gemm, gpu, options);
      return Plan(plan, plan.workspace_bytes);
    }
    if (const auto* attention = std::get_if<AttentionProblem>(&problem)) {
      const GpuAttentionPlan plan = plan_gpu_attention(*attention, gpu, options);
      return Plan(plan, plan.workspace_bytes);
    }
    const int sm_limit = usable_sms(gpu, options.num_sms);
    if (const auto* quantize = std::get_if<QuantizeProblem>(&problem)) {
      const GpuQuantizePlan plan = plan_gpu_quantize(*quantize, sm_limit);
      return Plan(plan, plan.workspace_bytes);
    }
    return Plan(sm_limit);
  }

  bool quantizes_result(const GemmProblem& problem, int device, const Options& options) const override {
    return gpu_gemm_quantizes_result(problem, properties(device), options);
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
