#include "backend/webgpu/backend.h"

#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/winograd.h"
#include "backend/webgpu/runtime/transfer.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

// Choosing a kernel costs far less than making its bind group, so a launch chooses again, from the same
// options.
struct Choice {
  bool batch_invariant = false;
  std::array<char, 64> kernel = {};
};

// The device, for a use that needs it to be sound.
class SoundGpu : public LockedGpu {
 public:
  explicit SoundGpu(int index) : LockedGpu(index) { (*this)->connection.check(); }
};

template <class Kind>
const Implementation<Kind>& implementation(const Kind& /*problem*/) {
  return implementation_of<Kind>;
}

void run(Recorder& recorder, const Problem& problem) {
  std::visit([&](const auto& kind) { implementation(kind).run(recorder, kind); }, problem);
}

class WebGpuBackend final : public Backend, public DeviceMemory {
 public:
  std::vector<DeviceDescription> devices() const override {
    DeviceDescription description{.device = {DeviceKind::kWebGpu, 0}};
    try {
      const SoundGpu gpu(0);
      const Capabilities& found = gpu->capabilities();
      description.name = found.name;
      description.architecture =
          concatenate(found.api, gpu->connection.api().is_dawn() ? ", Dawn" : ", wgpu-native",
                      found.is_software ? ", software" : "");
      description.processors = found.cores;
      description.path = found.matrix ? "matrix" : "plain";
    } catch (const Exception& error) {
      description.unusable_because = error.what();
    }
    return {description};
  }

  bool supports(const Tensor& tensor) const override {
    return tensor.parts == nullptr && tensor.dtype != Dtype::kFloat64;
  }

  bool supports(const Problem& problem) const override {
    const auto supports_kind = [](const auto& kind) {
      const auto& found = implementation(kind);
      return found.run != nullptr && (found.supports == nullptr || found.supports(kind));
    };
    return std::visit(supports_kind, problem);
  }

  std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                      const Options& options) const override {
    const SoundGpu gpu(device);
    Recorder recorder(*gpu, Recorder::Mode::kMeasure, options, nullptr);
    const auto list = [&](const auto& kind) -> std::vector<KernelEstimate> {
      const auto function = implementation(kind).kernels;
      return function != nullptr ? function(recorder, kind) : std::vector<KernelEstimate>{{"plain"}};
    };
    return std::visit(list, problem);
  }

  Plan plan(const Problem& problem, int device, const Options& options) const override {
    const SoundGpu gpu(device);
    Recorder recorder(*gpu, Recorder::Mode::kMeasure, options, nullptr);
    run(recorder, problem);
    Choice choice{options.batch_invariant};
    options.kernel.copy(choice.kernel.data(), choice.kernel.size() - 1);
    return Plan(choice, recorder.workspace_bytes());
  }

  PreparedLayout prepared_layout() const override {
    return {.row_alignment = 16, .least_winograd_channels = 32};
  }

  std::optional<TransformedFilters> transformed_filters(Size filters, Size channels,
                                                        Dtype dtype) const override {
    return winograd_filters(filters, channels, dtype);
  }

  void launch(const Problem& problem, const Plan& plan, int device, void* /*stream*/,
              std::byte* workspace) const override {
    const auto choice = plan.choice<Choice>();
    const SoundGpu gpu(device);
    Recorder recorder(*gpu, Recorder::Mode::kLaunch,
                      {.batch_invariant = choice.batch_invariant, .kernel = choice.kernel.data()}, workspace);
    run(recorder, problem);
  }

  const DeviceMemory* memory() const override { return this; }

  std::byte* allocate(int device, size_t bytes) const override {
    return SoundGpu(device)->buffers.allocate(bytes);
  }
  void release(int device, std::byte* address) const override { LockedGpu(device)->buffers.release(address); }
  void copy_to_device(int device, std::byte* to, const std::byte* from, size_t bytes) const override {
    upload(*SoundGpu(device), to, from, bytes);
  }
  void copy_to_host(int device, std::byte* to, const std::byte* from, size_t bytes) const override {
    download(*SoundGpu(device), to, from, bytes);
  }
  void synchronize(int device) const override { SoundGpu(device)->queue.finish(); }
};

}  // namespace

const Backend& backend() {
  // It is never destroyed, since arrays may be released during the process's exit.
  static const auto* instance = new WebGpuBackend;
  return *instance;
}

}  // namespace ridgeline::webgpu
