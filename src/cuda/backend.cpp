#include "cuda/backend.h"

#include "cuda/fill/fill.h"
#include "cuda/gemm/launch.h"
#include "cuda/runtime/device.h"

namespace ridgeline::gpu {
namespace {

class CudaBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override { return describe_devices(); }

  std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                      const Options& options) const override {
    if (const auto* gemm = std::get_if<GemmProblem>(&problem)) {
      return gpu_gemm_kernels(*gemm, properties(device), options);
    }
    return {{"fill"}};
  }

  Plan plan(const Problem& problem, int device, const Options& options) const override {
    const Gpu& gpu = properties(device);
    if (const auto* gemm = std::get_if<GemmProblem>(&problem)) {
      const GpuGemmPlan plan = plan_gpu_gemm(*gemm, gpu, options);
      return Plan(plan, plan.workspace_bytes);
    }
    return Plan(usable_sms(gpu, options.num_sms));
  }

  void launch(const Problem& problem, const Plan& plan, int device, void* stream,
              std::byte* workspace) const override {
    const DeviceScope scope(device);
    const Queue queue{device, properties(device), static_cast<cudaStream_t>(stream)};
    if (const auto* gemm = std::get_if<GemmProblem>(&problem)) {
      launch_gemm(queue, *gemm, plan.choice<GpuGemmPlan>(), workspace);
    } else {
      launch_fill(queue, std::get<FillProblem>(problem), plan.choice<int>());
    }
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace ridgeline::gpu
