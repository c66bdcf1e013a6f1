#include "cpu/backend.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "core/error.h"
#include "cpu/attention.h"
#include "cpu/conv/conv.h"
#include "cpu/fill.h"
#include "cpu/gemm.h"
#include "cpu/instruction_sets.h"
#include "cpu/moe.h"
#include "cpu/norm/norm.h"
#include "cpu/quantize.h"
#include "cpu/random.h"
#include "cpu/sequences.h"
#include "cpu/sum.h"
#include "cpu/thread_pool.h"

namespace ridgeline::cpu {
namespace {

const Microkernel* choose_microkernel(std::string_view name) {
  for (const Microkernel* kernel : microkernels()) {
    if (name.empty() || name == kernel->name) return kernel;
  }
  fail(Failure::kInvalidValue, "kernel '", name, "' cannot run on this CPU");
}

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

struct CpuChoice {
  const Microkernel* kernel;
  int threads;
  bool winograd;
  bool batch_invariant;
};

bool takes_winograd(const Problem& problem, const Options& options) {
  const auto* conv = std::get_if<ConvProblem>(&problem);
  if (conv == nullptr || conv->algorithm == ConvAlgorithm::kDirect) return false;
  return conv->algorithm == ConvAlgorithm::kWinograd || winograd_is_faster(*conv, options.batch_invariant);
}

void conv(const ConvProblem& problem, const CpuChoice& choice, std::byte* workspace) {
  if (choice.winograd) return winograd_conv(problem, *choice.kernel, choice.threads, workspace);
  if (problem.depthwise()) return depthwise_conv(problem, *choice.kernel, choice.threads);
  direct_conv(problem, *choice.kernel, choice.threads);
}

class CpuBackend final : public Backend {
 public:
  std::vector<DeviceDescription> devices() const override {
    return {{.name = model_name(),
             .architecture = microkernels().front()->name,
             .processors = available_threads(),
             .cache_bytes = last_level_cache_bytes()}};
  }

  std::vector<KernelEstimate> kernels(const Problem& problem, int /*device*/,
                                      const Options& /*options*/) const override {
    if (!has_choice_of_kernels(problem)) return {{"stream"}};
    std::vector<KernelEstimate> names;
    for (const Microkernel* kernel : microkernels()) names.push_back({kernel->name});
    return names;
  }

  Plan plan(const Problem& problem, int /*device*/, const Options& options) const override {
    const bool winograd = takes_winograd(problem, options);
    return Plan(CpuChoice{choose_microkernel(has_choice_of_kernels(problem) ? options.kernel : ""),
                          options.num_threads, winograd, options.batch_invariant},
                winograd ? winograd_workspace_bytes(std::get<ConvProblem>(problem)) : 0);
  }

  bool checks_indices() const override { return true; }

  void launch(const Problem& problem, const Plan& plan, int /*device*/, void* /*stream*/,
              std::byte* workspace) const override {
    auto choice = plan.choice<CpuChoice>();
    // The affinity may have changed since the plan was made.
    if (choice.threads == 0) choice.threads = available_threads();
    std::visit(
        Overloaded{
            [&](const GemmProblem& it) { gemm(it, *choice.kernel, choice.threads, choice.batch_invariant); },
            [&](const FillProblem& it) { fill(it, choice.threads); },
            [&](const QuantizeProblem& it) { quantize(it, choice.threads); },
            [&](const DequantizeProblem& it) { dequantize(it, choice.threads); },
            [](const RouteProblem& it) { route(it); },
            [&](const CombineProblem& it) { combine(it, choice.threads); },
            [](const NarrowProblem& it) { narrow(it); },
            [&](const AttentionProblem& it) { attention(it, *choice.kernel, choice.threads); },
            [&](const ConvProblem& it) { conv(it, choice, workspace); },
            [&](const TransformProblem& it) { transform_filters(it, choice.threads); },
            [&](const RowNormProblem& it) { row_norm(it, choice.threads); },
            [&](const GroupNormProblem& it) { group_norm(it, choice.threads); },
            [&](const DrawProblem& it) { draw(it, *choice.kernel, choice.threads); },
            [&](const DrawnSumProblem& it) { drawn_sum(it, *choice.kernel, choice.threads); },
            [&](const SumProblem& it) { sum(it, *choice.kernel, choice.threads); },
            [](const MlpProblem&) { fail(Failure::kUnsupportedDevice, "the CPU has no fused MLP"); },
            [](const BoundsProblem& it) { check_and_copy_bounds(it); }},
        problem);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace ridgeline::cpu
