#include "backend/cuda/backend.h"

#include "backend/cuda/common/runtime/device.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/plan/attention/decode.h"
#include "backend/cuda/plan/attention/gpu_plan.h"
#include "backend/cuda/plan/conv/gpu_plan.h"
#include "backend/cuda/plan/conv/hopper_winograd.h"
#include "backend/cuda/plan/gemm/few_rows.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/plan/mlp/gpu_plan.h"
#include "backend/cuda/plan/moe/gpu_plan.h"
#include "backend/cuda/plan/norm/gpu_plan.h"
#include "backend/cuda/plan/rope/gpu_plan.h"
#include "core/error.h"

namespace ridgeline::gpu {
namespace {

template <class Kind>
const Implementation<Kind>& implementation(const Kind& /*problem*/) {
  return implementation_of<Kind>;
}

// Each kind that can be fused has an overload beside its plan.
template <class Kind>
bool gpu_fuses(const Kind& /*problem*/, const Gpu& /*gpu*/, const Options& /*options*/) {
  return false;
}

class CudaBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override { return describe_devices(); }

  bool supports(const Problem& problem) const override {
    return std::visit([](const auto& kind) { return implementation(kind).launch != nullptr; }, problem);
  }
  using Backend::supports;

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

  bool fuses(const Problem& problem, int device, const Options& options) const override {
    return std::visit([&](const auto& kind) { return gpu_fuses(kind, properties(device), options); },
                      problem);
  }

  // TMA takes about three times as long to load a row that starts inside a cache line.
  PreparedLayout prepared_layout() const override {
    return {.row_alignment = 128, .least_winograd_channels = 64, .aligns_scales = true};
  }

  std::optional<TransformedFilters> transformed_filters(Size filters, Size channels,
                                                        Dtype dtype) const override {
    if (dtype == Dtype::kFloat32) return std::nullopt;
    // The transform is a grid of blocks, each the size of the transform of a single filter and channel.
    const Dims block = paired::transformed_shape(1, 1);
    return TransformedFilters{
        {block_count(filters, block[0]) * block[0], block_count(channels, paired::kAtomChannels) * block[1]},
        dtype};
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
