#include "backend/cpu/backend.h"

#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <fstream>

#include "backend/cpu/conv/winograd_layout.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "core/error.h"

namespace ridgeline::cpu {
namespace {

const Microkernel* choose_microkernel(std::string_view name) {
  for (const Microkernel* kernel : microkernels()) {
    if (name.empty() || name == kernel->name) return kernel;
  }
  fail(Failure::kInvalidValue, "kernel '", name, "' cannot run on this CPU");
}

#ifdef __APPLE__
std::string model_name() {
  std::array<char, 128> name{};
  size_t size = name.size() - 1;
  return sysctlbyname("machdep.cpu.brand_string", name.data(), &size, nullptr, 0) == 0 ? name.data() : "CPU";
}

// That of the performance cores.
int64_t last_level_cache_bytes() {
  int64_t bytes = 0;
  size_t size = sizeof(bytes);
  return sysctlbyname("hw.perflevel0.l2cachesize", &bytes, &size, nullptr, 0) == 0 ? bytes : 0;
}
#else
std::string model_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return "CPU";
}

int64_t last_level_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  return std::max({0L, sysconf(_SC_LEVEL3_CACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)});
#else
  return 0;
#endif
}
#endif

struct CpuChoice {
  const Microkernel* kernel;
  int threads;
  bool batch_invariant;
};

template <class Kind>
const Implementation<Kind>& implementation(const Kind& /*problem*/) {
  return implementation_of<Kind>;
}

class CpuBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override {
    return {{.name = model_name(),
             .architecture = microkernels().front()->name,
             .processors = available_threads(),
             .cache_bytes = last_level_cache_bytes()}};
  }

  bool supports(const Problem& problem) const override {
    return std::visit([](const auto& kind) { return implementation(kind).run != nullptr; }, problem);
  }
  using Backend::supports;

  std::vector<KernelEstimate> kernels(const Problem& problem, int /*device*/,
                                      const Options& /*options*/) const override {
    if (!has_choice_of_kernels(problem)) return {{"stream"}};
    std::vector<KernelEstimate> names;
    for (const Microkernel* kernel : microkernels()) names.push_back({kernel->name});
    return names;
  }

  Plan plan(const Problem& problem, int /*device*/, const Options& options) const override {
    const auto workspace_bytes = [&](const auto& kind) {
      const auto function = implementation(kind).workspace_bytes;
      return function == nullptr ? 0 : function(kind, options);
    };
    return Plan(CpuChoice{choose_microkernel(has_choice_of_kernels(problem) ? options.kernel : ""),
                          options.num_threads, options.batch_invariant},
                std::visit(workspace_bytes, problem));
  }

  PreparedLayout prepared_layout() const override {
    return {.row_alignment = 128, .least_winograd_channels = winograd::kMinUsefulChannels};
  }

  std::optional<TransformedFilters> transformed_filters(Size filters, Size channels,
                                                        Dtype /*dtype*/) const override {
    using namespace winograd;
    return TransformedFilters{{block_count(filters, kPanelFilters), block_count(channels, kChannelsPerBlock),
                               kPoints, kChannelsPerBlock, kPanelFilters},
                              Dtype::kFloat32};
  }

  bool fuses(const Problem& problem, int /*device*/, const Options& /*options*/) const override {
    const auto* gemm = std::get_if<GemmProblem>(&problem);
    return gemm != nullptr && !gemm->epilogue.scale_comes_first;
  }

  bool checks_indices() const override { return true; }

  void launch(const Problem& problem, const Plan& plan, int /*device*/, void* /*stream*/,
              std::byte* workspace) const override {
    auto choice = plan.choice<CpuChoice>();
    // The affinity may have changed since the plan was made.
    if (choice.threads == 0) choice.threads = available_threads();
    const Context context{*choice.kernel, choice.threads, choice.batch_invariant, workspace};
    std::visit([&](const auto& kind) { implementation(kind).run(kind, context); }, problem);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace ridgeline::cpu
