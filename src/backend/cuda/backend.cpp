#include "backend/cuda/backend.h"

#include "backend/cuda/common/runtime/device.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/plan/mlp/gpu_plan.h"
#include "core/error.h"

namespace ridgeline::gpu {
namespace {

template <class Kind>
const Implementation<Kind>& implementation(const Kind& /*problem*/) {
  if (implementation_of<Kind>.launch == nullptr)
    fail(Failure::kUnsupportedDevice, "a GPU has no kernel for it");
  return implementation_of<Kind>;
}

class CudaBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override { return describe_devices(); }

  std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                      const Options& options) const override {
    const auto list = [&](const auto& kind) -> std::vector<KernelEstimate> {
      const auto& found = implementation(kind);
      if (found.kernels == nullptr) return {{std::string(found.name)}};
      return found.kernels(kind, properties(device), options);
    };
    return std::visit(list, problem);
  }

  Plan plan(const Problem& problem, int device, const Options& options) const override {
    return std::visit(
        [&](const auto& kind) { return implementation(kind).plan(kind, properties(device), options); },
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
    std::visit([&](const auto& kind) { implementation(kind).launch(queue, kind, plan, workspace); }, problem);
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace ridgeline::gpu
