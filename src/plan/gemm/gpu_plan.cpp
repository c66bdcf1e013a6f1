#include "plan/gemm/gpu_plan.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "plan/gemm/cost_model.h"
#include "plan/gemm/tma_layout.h"

namespace ridgeline {
namespace {

constexpr std::string_view kFallbackName = "fallback";

// The Hopper kernel counts rows, columns and tiles in 32 bits, with room for a cluster's overhang.
bool fits_32_bits(const GemmProblem& problem) {
  constexpr int64_t kLimit = (int64_t{1} << 31) - (1 << 16);
  if (std::max({problem.m, problem.n, problem.k}) > kLimit) return false;
  const int64_t smallest_tiles = ceil_div(problem.m, kMmaRows) * ceil_div(problem.n, 16);
  return smallest_tiles <= kLimit / 2 / problem.batch_count();
}

bool suits_tensor_cores(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const bool true_fp32 = problem.a.values.dtype == Dtype::kFloat32 && !options.allow_tf32;
  return gpu.hopper && problem.k > 0 && !true_fp32 && fits_32_bits(problem);
}

bool suits_tma_store(const GemmProblem& problem, const Matrix& matrix) {
  // TMA moves 16 bytes at a time, so rows that end inside such a unit are left to plain stores.
  return matrix.dtype == problem.a.values.dtype && size_of(matrix.dtype) == 2 && problem.n % 8 == 0 &&
         tma_addressable(matrix, problem.m, problem.n);
}

// Everything but the configuration.
GpuGemmPlan plan_layouts(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  if (problem.a.scales.present() || problem.b.scales.present()) {
    fail(Failure::kInvalidType, "no GPU kernel takes scaled operands");
  }
  GpuGemmPlan plan;
  HopperShape& shape = plan.shape;
  shape.sm_limit = usable_sms(gpu, options.num_sms);
  plan.tensor_cores = options.kernel != kFallbackName && suits_tensor_cores(problem, gpu, options);
  if (!plan.tensor_cores) return plan;

  const auto major_after_repacking = [&](const Matrix& operand, int64_t rows, int copies) {
    const Repacked repacked = repacked_layout(operand, rows, problem.k, problem.batch_sizes);
    plan.workspace_bytes += copies * repacked.bytes;
    return repacked.major;
  };
  const auto a_major = tma_major(problem.a.values, problem.m, problem.k);
  auto b_major = tma_major(problem.b.values, problem.n, problem.k);
  if (problem.gated() && tma_major(problem.b_up.values, problem.n, problem.k) != b_major) b_major.reset();
  plan.repack_a = !a_major;
  plan.repack_b = !b_major;
  shape.a_major = a_major ? *a_major : major_after_repacking(problem.a.values, problem.m, 1);
  shape.b_major =
      b_major ? *b_major : major_after_repacking(problem.b.values, problem.n, problem.gated() ? 2 : 1);

  const Epilogue& epilogue = problem.epilogue;
  plan.tma_store = suits_tma_store(problem, problem.out) &&
                   (!epilogue.residual.present() || suits_tma_store(problem, epilogue.residual));
  shape.m = static_cast<int>(problem.m);
  shape.n = static_cast<int>(problem.n);
  shape.k = static_cast<int>(problem.k);
  shape.batch_outer = static_cast<int>(problem.batch_sizes.outer);
  shape.batch_inner = static_cast<int>(problem.batch_sizes.inner);
  shape.dtype = problem.a.values.dtype;
  const auto alignment = [](const Matrix& matrix) {
    return pitch_alignment(std::max(matrix.row_stride, matrix.column_stride), matrix.dtype);
  };
  if (!plan.repack_a) shape.a_alignment = alignment(problem.a.values);
  if (!plan.repack_b) shape.b_alignment = alignment(problem.b.values);
  shape.out_alignment = alignment(problem.out);
  shape.gated = problem.gated();
  shape.heavy_epilogue = !plan.tma_store || epilogue.activation.kind > ActivationKind::kRelu;
  shape.residual = epilogue.residual.present();
  shape.batch_invariant = options.batch_invariant;
  return plan;
}

struct Ranked {
  HopperConfig config;
  double microseconds;
  size_t position;  // Breaks ties, so that the choice does not depend on the sorting algorithm.
};

std::vector<Ranked> ranked_configs(const HopperShape& shape, const Gpu& gpu) {
  std::vector<Ranked> ranked;
  for (const HopperConfig& config : legal_configs(shape, gpu)) {
    ranked.push_back({config, estimate_microseconds(shape, config, gpu), ranked.size()});
  }
  std::ranges::sort(ranked, {},
                    [](const Ranked& entry) { return std::pair(entry.microseconds, entry.position); });
  return ranked;
}

// Ranking costs tens of microseconds, several launches' worth, so each thread remembers its answers. The key
// holds no address of any array.
HopperConfig best_config(const HopperShape& shape, const Gpu& gpu) {
  struct Key {
    HopperShape shape;
    Gpu gpu;
    bool operator==(const Key&) const = default;
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept {
      size_t hash = 0;
      for (const int size : {key.shape.m, key.shape.n, key.shape.k, key.shape.batch_inner}) {
        hash = hash * 1000003 + static_cast<size_t>(size);
      }
      return hash;
    }
  };
  constexpr size_t kCapacity = 1 << 14;
  thread_local std::unordered_map<Key, HopperConfig, Hash> remembered;

  const Key key{shape, gpu};
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kCapacity) remembered.clear();
  return remembered.emplace(key, ranked_configs(shape, gpu).at(0).config).first->second;
}

}  // namespace

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  GpuGemmPlan plan = plan_layouts(problem, gpu, options);
  if (options.kernel.empty() || options.kernel == kFallbackName) {
    if (plan.tensor_cores) plan.config = best_config(plan.shape, gpu);
    return plan;
  }
  if (plan.tensor_cores) {
    for (const HopperConfig& config : legal_configs(plan.shape, gpu)) {
      plan.config = config;
      if (name_of(config) == options.kernel) return plan;
    }
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this product");
}

std::vector<KernelEstimate> gpu_gemm_kernels(const GemmProblem& problem, const Gpu& gpu,
                                             const Options& options) {
  std::vector<KernelEstimate> kernels;
  if (const GpuGemmPlan plan = plan_layouts(problem, gpu, options); plan.tensor_cores) {
    for (const Ranked& ranked : ranked_configs(plan.shape, gpu)) {
      kernels.push_back({name_of(ranked.config), ranked.microseconds});
    }
  }
  kernels.push_back({std::string(kFallbackName)});
  return kernels;
}

}  // namespace ridgeline
