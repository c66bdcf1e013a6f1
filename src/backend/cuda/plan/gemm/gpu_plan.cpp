#include "backend/cuda/plan/gemm/gpu_plan.h"

#include <algorithm>
#include <unordered_map>

#include "backend/cuda/plan/gemm/cost_model.h"
#include "backend/cuda/plan/gemm/grouped_route.h"
#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/cuda/plan/gemm/weight_form.h"
#include "core/error.h"

namespace ridgeline {
namespace {

constexpr std::string_view kFallbackName = "fallback";

// The Hopper kernel counts rows, columns and tiles in 32 bits, with room for a cluster's overhang.
bool fits_32_bits(const GemmProblem& problem) {
  constexpr int64_t kLimit = (int64_t{1} << 31) - (1 << 16);
  if (std::max({problem.m, problem.n * (problem.gated() ? 2 : 1), problem.k}) > kLimit) return false;
  const int64_t smallest_tiles = ceil_div(problem.m, kMmaRows) * ceil_div(problem.n, 16);
  return smallest_tiles <= kLimit / 2 / problem.batch_count();
}

bool suits_tma_store(const GemmProblem& problem, const Matrix& matrix, Dtype store_type) {
  // TMA moves 16 bytes at a time, so rows that end inside such a unit are left to plain stores.
  return matrix.dtype == store_type && size_of(matrix.dtype) == 2 && problem.n % 8 == 0 &&
         tma_addressable(matrix, problem.m, problem.n);
}

void plan_scales(const GemmProblem& problem, GpuGemmPlan& plan) {
  const Operand a = left_to_the_kernel(problem.a, plan.a_staging);
  const Operand b = left_to_the_kernel(problem.b, plan.b_staging);
  GemmShape& shape = plan.shape;
  if (!a.quantized() && !b.quantized() && !a.global_scale.present() && !b.global_scale.present()) return;
  shape.family = Family::kScaled;
  shape.b_rows_per_scale = rows_per_scale(b, problem.b_up);
  if (is_float8(shape.dtype))
    shape.store_type = problem.out.dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBfloat16;
}

uint8_t alignment_of(const Matrix& matrix) {
  return pitch_alignment(std::max(matrix.row_stride, matrix.column_stride), matrix.dtype);
}

struct LoadKind {
  Major major;
  uint8_t alignment;
};

// Leaves the operand in place if TMA can read it there, and otherwise makes room for a copy.
LoadKind plan_loads(const Operand& operand, const Matrix& up, const StagedShape& shape, Staging& staging,
                    GpuGemmPlan& plan) {
  const int64_t rows = shape.rows;
  if (staging == Staging::kInPlace) {
    const auto major = tma_major(operand.values, rows, shape.k);
    if (major && (major == Major::kK || shape.allows_mn_major) &&
        (!up.present() || tma_major(up, rows, shape.k) == major))
      return {*major, alignment_of(operand.values)};
    staging = Staging::kRepack;
  }
  const Repacked copy = staged_layout(operand, staging, shape);
  plan.workspace_bytes += (up.present() ? 2 : 1) * copy.bytes;
  return {copy.major, kLineBytes};
}

// The two ways to use the tensor cores. Either B is upcast in registers, which on Hopper takes a swapped
// tile, or the operands are first staged in the workspace where they need it.
struct Routes {
  WeightForm swapped = WeightForm::kNone;
  Arithmetic when_swapped{};
  std::optional<Arithmetic> staged;

  // Swapped tiles read B again for every 64 rows, so with enough rows it is cheaper to dequantise B once.
  bool prefers_swapped(int64_t rows) const {
    if (swapped == WeightForm::kNone) return false;
    return !staged || staged->dtype == Dtype::kFloat32 || rows <= (is_fp4(swapped) ? 512 : 256);
  }
};

Routes swapped_route(const GemmProblem& problem, const Gpu& gpu) {
  if (!problem.b.quantized()) return {};
  if (gpu.hopper) return {weight_form(problem), {problem.a.values.dtype}};
  const auto arithmetic = arithmetic_in_registers(problem);
  if (!arithmetic) return {};
  return {problem.b.values.dtype == Dtype::kFloat4Pair ? WeightForm::kFp4 : WeightForm::kFp8, *arithmetic};
}

Routes routes_for(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  constexpr int64_t kLongestPortableK = 1 << 28;  // The portable kernel counts bytes along K in 32 bits.
  const bool grouped = problem.groups.present();
  if (problem.k == 0 || (!gpu.hopper && problem.k > kLongestPortableK) ||
      !(grouped ? fits_grouped_scheduler(problem) : fits_32_bits(problem)))
    return {};
  Routes routes = swapped_route(problem, gpu);
  const auto arithmetic = choose_arithmetic(problem, options, gpu.hopper);
  // The two routes round differently, unless B only needs transposing, so a batch-invariant call keeps to the
  // swapped one.
  const bool is_bound = options.batch_invariant && routes.swapped != WeightForm::kNone &&
                        routes.swapped != WeightForm::kFp8Transposed;
  if (grouped ? arithmetic && suits_groups(problem, *arithmetic) : !is_bound) routes.staged = arithmetic;
  return routes;
}

// Plans everything but the tile configuration.
GpuGemmPlan plan_layouts(const GemmProblem& problem, const Gpu& gpu, const Options& options,
                         const Routes& routes, bool swapped) {
  GpuGemmPlan plan;
  GemmShape& shape = plan.shape;
  shape.sm_limit = usable_sms(gpu, options.num_sms);
  const auto arithmetic = swapped ? routes.when_swapped : routes.staged;
  if (!arithmetic) return plan;

  plan.tensor_cores = true;
  if (!gpu.hopper) plan.portable.emplace();
  plan.a_staging = arithmetic->a;
  plan.b_staging = arithmetic->b;
  shape.m = static_cast<int>(problem.m);
  shape.n = static_cast<int>(problem.n);
  shape.k = static_cast<int>(problem.k);
  shape.a_repeats = problem.a_repeats;
  shape.batch_outer = static_cast<int>(problem.batch_sizes.outer);
  shape.batch_inner = static_cast<int>(problem.batch_sizes.inner);
  if (problem.groups.present()) assume_groups(problem, shape);
  shape.dtype = shape.store_type = arithmetic->dtype;
  if (swapped) {
    shape.family = Family::kSwapped;
    shape.weight_form = routes.swapped;
    shape.store_type = problem.out.dtype;
    if (gpu.hopper) shape.b_scale_words = scale_words(problem.b, problem.k, routes.swapped);
  } else if (problem.quantized()) {
    plan_scales(problem, plan);
  }

  const LoadKind a = plan_loads(problem.a, {}, staged_a_shape(problem, plan), plan.a_staging, plan);
  const LoadKind b = swapped ? LoadKind{routes.swapped == WeightForm::kFp8Transposed ? Major::kMn : Major::kK,
                                        alignment_of(problem.b.values)}
                             : plan_loads(problem.b, problem.b_up.values, staged_b_shape(problem, shape),
                                          plan.b_staging, plan);
  if (gpu.hopper) shape.rows = row_source(problem, shape);
  if (shape.rows == RowSource::kCopied) plan.workspace_bytes += ordered_rows_layout(problem, shape).bytes;
  shape.a_major = a.major;
  shape.b_major = b.major;
  shape.a_alignment = a.alignment;
  shape.b_alignment = b.alignment;

  const Epilogue& epilogue = problem.epilogue;
  plan.tma_store =
      !swapped && suits_tma_store(problem, problem.out, shape.store_type) &&
      (!epilogue.residual.present() || suits_tma_store(problem, epilogue.residual, shape.store_type));
  shape.out_alignment = alignment_of(problem.out);
  shape.gated = problem.gated();
  shape.heavy_epilogue = !plan.tma_store || epilogue.activation.kind > ActivationKind::kRelu;
  shape.residual = epilogue.residual.present();
  shape.batch_invariant = options.batch_invariant;
  return plan;
}

template <class Config>
struct Ranked {
  Config config;
  double microseconds;
  size_t position;  // Breaks ties, so that the choice does not depend on the sorting algorithm.
};

template <class Config>
std::vector<Ranked<Config>> rank(const std::vector<Config>& configs, const GemmShape& shape, const Gpu& gpu) {
  std::vector<Ranked<Config>> ranked;
  ranked.reserve(configs.size());
  for (const Config& config : configs)
    ranked.push_back({config, estimate_microseconds(shape, config, gpu), ranked.size()});
  std::ranges::sort(ranked, {},
                    [](const auto& entry) { return std::pair(entry.microseconds, entry.position); });
  return ranked;
}

GpuGemmPlan with_config(GpuGemmPlan plan, const HopperConfig& config) {
  plan.config = config;
  return plan;
}

GpuGemmPlan with_config(GpuGemmPlan plan, const PortableConfig& config) {
  plan.portable = config;
  plan.workspace_bytes += partial_sums_bytes(plan.shape, config);
  return plan;
}

KernelEstimate estimate_of(const GpuGemmPlan& plan, const Gpu& gpu) {
  if (plan.portable)
    return {name_of(*plan.portable, plan.shape), estimate_microseconds(plan.shape, *plan.portable, gpu)};
  return {name_of(plan.config), estimate_microseconds(plan.shape, plan.config, gpu)};
}

// Ranking costs tens of microseconds, several launches' worth, so each thread remembers its answers. The key
// holds no address of any array.
HopperConfig best_config(const GemmShape& shape, const Gpu& gpu) {
  struct Key {
    GemmShape shape;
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
  return remembered.emplace(key, rank(legal_configs(shape, gpu), shape, gpu).at(0).config).first->second;
}

bool forces_quantizing(const Options& options) {
  return options.kernel.starts_with(name_of(Family::kScaled, Role::kQuantizing));
}

}  // namespace

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  // In a layer of several GEMMs, a forced quantising kernel applies only to the GEMM that it can run.
  const bool chooses = options.kernel.empty() || (problem.groups.present() && !problem.out_scales.present() &&
                                                  forces_quantizing(options));
  if (chooses || options.kernel == kFallbackName) {
    const Routes routes = chooses ? routes_for(problem, gpu, options) : Routes{};
    GpuGemmPlan plan = plan_layouts(problem, gpu, options, routes, routes.prefers_swapped(problem.m));
    if (plan.portable)
      return with_config(plan, rank(legal_portable_configs(plan.shape), plan.shape, gpu).at(0).config);
    if (plan.tensor_cores) plan.config = best_config(plan.shape, gpu);
    return plan;
  }
  for (const GpuGemmPlan& plan : gpu_gemm_plans(problem, gpu, options)) {
    if (estimate_of(plan, gpu).name == options.kernel) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this GEMM");
}

std::vector<GpuGemmPlan> gpu_gemm_plans(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const Routes routes = routes_for(problem, gpu, options);
  const bool preferred = routes.prefers_swapped(problem.m);
  std::vector<GpuGemmPlan> plans;
  for (const bool swapped : {preferred, !preferred}) {
    if (swapped ? routes.swapped == WeightForm::kNone : !routes.staged) continue;
    const GpuGemmPlan plan = plan_layouts(problem, gpu, options, routes, swapped);
    const auto add = [&](const auto& configs) {
      for (const auto& ranked : rank(configs, plan.shape, gpu))
        plans.push_back(with_config(plan, ranked.config));
    };
    plan.portable ? add(legal_portable_configs(plan.shape)) : add(legal_configs(plan.shape, gpu));
  }
  return plans;
}

bool gpu_gemm_quantizes_result(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const auto arithmetic = routes_for(problem, gpu, options).staged;
  if (!arithmetic || !suits_quantizing_tile(problem, *arithmetic)) return false;
  if (!options.kernel.empty()) return forces_quantizing(options);

  const auto time_of = [&](const GemmProblem& gemm) {
    const GpuGemmPlan plan = plan_gpu_gemm(gemm, gpu, options);
    return estimate_microseconds(plan.shape, plan.config, gpu);
  };
  GemmProblem unrounded = problem;
  unrounded.out.dtype = Dtype::kFloat32;
  unrounded.out_scales = {};
  // The fp32 values are written and read again.
  const double bytes = 2.0 * static_cast<double>(problem.m * problem.n) * sizeof(float);
  const double pass =
      fitted_constants({.family = Family::kScaled}).launch + 1e6 * bytes / gpu.bytes_per_second;
  return time_of(problem) <= time_of(unrounded) + pass;
}

std::vector<KernelEstimate> gpu_gemm_kernels(const GemmProblem& problem, const Gpu& gpu,
                                             const Options& options) {
  std::vector<KernelEstimate> kernels;
  for (const GpuGemmPlan& plan : gpu_gemm_plans(problem, gpu, options))
    kernels.push_back(estimate_of(plan, gpu));
  kernels.push_back({std::string(kFallbackName)});
  return kernels;
}

}  // namespace ridgeline
