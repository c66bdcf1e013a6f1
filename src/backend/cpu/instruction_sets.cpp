// Detects the CPU's instruction sets.
#include "backend/cpu/instruction_sets.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/error.h"

namespace ridgeline::cpu {
namespace {

std::vector<const Microkernel*> supported() {
  std::vector<const Microkernel*> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
    kernels.push_back(&avx512::kMicrokernel);
  // Every CPU with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(&avx2::kMicrokernel);
#endif
  kernels.push_back(&baseline::kMicrokernel);
  return kernels;
}

std::vector<const Microkernel*> allowed() {
  const char* setting = std::getenv("RIDGELINE_CPU_PATH");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view path = setting != nullptr && *setting != 0 ? setting : "auto";
  std::vector<const Microkernel*> kernels = supported();
  if (path == "auto") return kernels;
  const auto first = std::ranges::find(kernels, path, &Microkernel::name);
  if (first != kernels.end()) return {first, kernels.end()};
  std::string names = "'auto'";
  for (const Microkernel* kernel : kernels) names += concatenate(", '", kernel->name, "'");
  fail(Failure::kInvalidValue, "RIDGELINE_CPU_PATH is '", path, "', but on this CPU must be one of ", names);
}

}  // namespace

std::span<const Microkernel* const> microkernels() {
  static const auto kernels = allowed();
  return kernels;
}

}  // namespace ridgeline::cpu
