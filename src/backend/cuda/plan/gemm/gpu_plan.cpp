#include "backend/cuda/plan/gemm/gpu_plan.h"

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "backend/cuda/plan/gemm/cost_model.h"
#include "backend/cuda/plan/gemm/few_rows.h"
#include "backend/cuda/plan/gemm/fitted_route.h"
#include "backend/cuda/plan/gemm/grouped_route.h"
#include "backend/cuda/plan/gemm/mixed_route.h"
#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/cuda/plan/gemm/weight_form.h"
#include "core/error.h"
#include "core/small_vector.h"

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

bool has_one_scale_along_k(const Operand& operand, int64_t k) {
  return operand.quantized() && operand.block_columns >= k && is_plain(operand.scales.dtype) &&
         !operand.global_scale.present() && std::abs(operand.scales.row_stride) < (1 << 28);
}

void plan_scales(const GemmProblem& problem, const Gpu& gpu, const Options& options, GpuGemmPlan& plan) {
  const Operand a = left_to_the_kernel(problem.a, plan.a_staging);
  const Operand b = left_to_the_kernel(problem.b, plan.b_staging);
  GemmShape& shape = plan.shape;
  if (!a.quantized() && !b.quantized() && !a.global_scale.present() && !b.global_scale.present()) return;
  shape.family = Family::kScaled;
  // With few rows a transposed weight takes a swapped tile, whose bits a batch-invariant call must keep to.
  const bool keeps_to_stages = options.batch_invariant && weight_form(problem) == WeightForm::kFp8Transposed;
  shape.b_rows_per_scale = rows_per_scale(b, problem.b_up);
  // Two large grouped tiles have no registers for this, and are worth more to a weight with one scale.
  const bool gains = !shape.grouped() || shape.b_rows_per_scale < kMaxRowsPerScale;
  shape.column_scales_at_end = gpu.hopper && gains && !keeps_to_stages && has_one_scale_along_k(b, problem.k);
  shape.row_scales_at_end = shape.column_scales_at_end && has_one_scale_along_k(a, problem.k);
  shape.fast_accum =
      problem.fast_accum && shape.row_scales_at_end && is_float8(shape.dtype) && !options.batch_invariant;
  if (shape.column_scales_at_end) shape.b_rows_per_scale = kMaxRowsPerScale;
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

// A way to use the tensor cores. Either B is upcast in registers, which on Hopper takes a swapped or a mixed
// tile, or the operands are first staged in the workspace where they need it.
struct Route {
  Family family = Family::kDense;  // This stands for the scaled family too.
  WeightForm form = WeightForm::kNone;
  Arithmetic arithmetic{};
};

// The preferred one comes first.
using Routes = SmallVector<Route, 3>;

WeightForm portable_form(Dtype weights) {
  if (is_integer(weights)) return is_pair(weights) ? WeightForm::kInt4 : WeightForm::kInt8;
  return is_pair(weights) ? WeightForm::kFp4 : WeightForm::kFp8;
}

std::optional<Route> swapped_route(const GemmProblem& problem, const Gpu& gpu) {
  const Operand& b = problem.b;
  if (!b.quantized()) return std::nullopt;
  if (!gpu.hopper) {
    const auto arithmetic = arithmetic_in_registers(problem);
    if (!arithmetic) return std::nullopt;
    return Route{Family::kSwapped, portable_form(b.values.dtype), *arithmetic};
  }
  const WeightForm form = weight_form(problem);
  if (form == WeightForm::kNone) return std::nullopt;
  return Route{Family::kSwapped, form, {problem.a.values.dtype}};
}

int64_t rows_of_each_matrix(const GemmProblem& problem) {
  GemmShape shape;
  if (problem.groups.present()) assume_groups(problem, shape);
  return problem.groups.present() ? shape.m : problem.m;
}

Routes usual_routes(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  constexpr int64_t kLongestPortableK = 1 << 28;  // The portable kernel counts bytes along K in 32 bits.
  constexpr int kMostRowsBeforeMixed = 32;
  const bool grouped = problem.groups.present();
  if (problem.k == 0 || (!gpu.hopper && problem.k > kLongestPortableK) ||
      !(grouped ? fits_grouped_scheduler(problem) : fits_32_bits(problem)))
    return {};
  Routes routes;
  const std::optional<Route> swapped = swapped_route(problem, gpu);
  if (swapped) routes.push_back(*swapped);

  // The routes round differently, unless B only needs transposing, so a batch-invariant call keeps to one.
  if (const auto mixed = gpu.hopper ? mixed_route(problem) : std::nullopt) {
    const Route route{Family::kMixed, mixed->form, mixed->arithmetic};
    if (options.batch_invariant) return {route};
    const bool is_second = swapped && rows_of_each_matrix(problem) <= kMostRowsBeforeMixed;
    routes.insert(is_second ? 1 : 0, route);
    return routes;
  }
  const auto staged = choose_arithmetic(problem, options, gpu.hopper);
  const bool is_bound = options.batch_invariant && swapped && swapped->form != WeightForm::kFp8Transposed;
  if (!staged || (grouped ? !suits_groups(problem, *staged) : is_bound)) return routes;
  // Swapped tiles read B again for every 64 rows, so with enough rows it is cheaper to dequantise B once.
  const bool is_second = swapped && (staged->dtype == Dtype::kFloat32 ||
                                     problem.m <= (weight_bits(swapped->form) == 4 ? 512 : 256));
  routes.insert(is_second ? 1 : 0, {.arithmetic = *staged});
  return routes;
}

void plan_weights_in_registers(const GemmProblem& problem, const Gpu& gpu, const Route& route,
                               GpuGemmPlan& plan) {
  GemmShape& shape = plan.shape;
  shape.family = route.family;
  shape.weight_form = route.form;
  shape.store_type = problem.out.dtype;
  if (shape.fitted()) {
    shape.fitted_rows = fitted_rows(shape);
  } else if (shape.mixed()) {
    plan.stages_scales = !describe_weight_scales(problem, shape);
    const StagedScales staged = staged_scales(problem, shape);
    if (plan.stages_scales) plan.workspace_bytes += staged.scale_bytes + staged.zero_bytes;
  } else if (gpu.hopper) {
    shape.b_scale_words = scale_words(problem.b, problem.k, route.form);
  }
}

// Plans everything but the tile configuration.
GpuGemmPlan plan_layouts(const GemmProblem& problem, const Gpu& gpu, const Options& options,
                         const Route& route) {
  GpuGemmPlan plan;
  GemmShape& shape = plan.shape;
  shape.sm_limit = usable_sms(gpu, options.num_sms);
  const bool swapped = route.form != WeightForm::kNone;
  plan.tensor_cores = true;
  if (!gpu.hopper) plan.portable.emplace();
  plan.a_staging = route.arithmetic.a;
  plan.b_staging = route.arithmetic.b;
  shape.m = static_cast<int>(problem.m);
  shape.n = static_cast<int>(problem.n);
  shape.k = static_cast<int>(problem.k);
  shape.a_repeats = problem.a_repeats;
  shape.batch_outer = static_cast<int>(problem.batch_sizes.outer);
  shape.batch_inner = static_cast<int>(problem.batch_sizes.inner);
  if (problem.groups.present()) assume_groups(problem, shape);
  shape.dtype = shape.store_type = route.arithmetic.dtype;
  if (swapped) {
    plan_weights_in_registers(problem, gpu, route, plan);
  } else if (problem.quantized()) {
    plan_scales(problem, gpu, options, plan);
  }

  const LoadKind a = plan_loads(problem.a, {}, staged_a_shape(problem, plan), plan.a_staging, plan);
  const LoadKind b = swapped ? LoadKind{route.form == WeightForm::kFp8Transposed ? Major::kMn : Major::kK,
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
  shape.quantizes = problem.out_scales.present();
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

Routes routes_for(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  Routes routes = usual_routes(problem, gpu, options);
  if (routes.size() != 1 || !gpu.hopper || problem.m <= kLeastFittedRows) return routes;
  const GpuGemmPlan dense = plan_layouts(problem, gpu, options, routes[0]);
  if (!dense.tma_store || dense.workspace_bytes > 0 || !suits_fitted_tile(problem, dense.shape))
    return routes;
  // The fitted tile must be predicted to gain more than the model's usual error. With a short K it loses
  // about 10% that the model does not see.
  constexpr int kLeastK = 2048;
  constexpr double kMargin = 0.96;
  const auto time_of = [&](const GemmShape& shape) {
    return estimate_microseconds(shape, best_config(shape, gpu), gpu);
  };
  const Route fitted{Family::kMixed, WeightForm::kPlain, routes[0].arithmetic};
  const bool gains = problem.k >= kLeastK && time_of(plan_layouts(problem, gpu, options, fitted).shape) <
                                                 kMargin * time_of(dense.shape);
  routes.insert(gains ? 0 : 1, fitted);
  return routes;
}

bool forces_quantizing(const Options& options) { return options.kernel.starts_with("quantizing"); }

bool suits_quantizing_tile(const GemmProblem& problem, const Arithmetic& arithmetic) {
  const bool is_one_result =
      problem.groups.present() ? !problem.groups.fills_gaps && problem.gated() : problem.batch_count() == 1;
  return is_one_result && !problem.epilogue.residual.present() && arithmetic.dtype == Dtype::kFloat8E4m3 &&
         problem.n % kFp8StageK == 0 && tma_addressable(problem.out, problem.m, problem.n);
}

}  // namespace

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  // In a layer of several GEMMs, a forced quantising kernel applies only to the GEMM that it can run.
  const bool chooses = options.kernel.empty() || (problem.groups.present() && !problem.out_scales.present() &&
                                                  forces_quantizing(options));
  if (chooses || options.kernel == kFallbackName) {
    const Routes routes = chooses ? routes_for(problem, gpu, options) : Routes{};
    if (routes.empty()) return {.shape = {.sm_limit = usable_sms(gpu, options.num_sms)}};
    GpuGemmPlan plan = plan_layouts(problem, gpu, options, routes[0]);
    if (plan.portable)
      return with_config(plan, rank(legal_portable_configs(plan.shape), plan.shape, gpu).at(0).config);
    plan.config = best_config(plan.shape, gpu);
    return plan;
  }
  for (const GpuGemmPlan& plan : gpu_gemm_plans(problem, gpu, options)) {
    if (estimate_of(plan, gpu).name == options.kernel) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this GEMM");
}

std::vector<GpuGemmPlan> gpu_gemm_plans(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  std::vector<GpuGemmPlan> plans;
  for (const Route& route : routes_for(problem, gpu, options)) {
    const GpuGemmPlan plan = plan_layouts(problem, gpu, options, route);
    const auto add = [&](const auto& configs) {
      for (const auto& ranked : rank(configs, plan.shape, gpu))
        plans.push_back(with_config(plan, ranked.config));
    };
    plan.portable ? add(legal_portable_configs(plan.shape)) : add(legal_configs(plan.shape, gpu));
  }
  return plans;
}

bool gpu_gemm_quantizes_result(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const Routes routes = routes_for(problem, gpu, options);
  if (!gpu.hopper || routes.empty() || routes[0].form != WeightForm::kNone ||
      !suits_quantizing_tile(problem, routes[0].arithmetic))
    return false;
  if (plan_layouts(problem, gpu, options, routes[0]).shape.family != Family::kScaled) return false;
  if (!options.kernel.empty()) return forces_quantizing(options);
  // With fewer rows in a group, this wide tile streams the weights 3% slower than the model expects.
  constexpr int kFewestRows = 32;
  if (rows_of_each_matrix(problem) < kFewestRows) return false;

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

bool applies_scale(const GpuGemmPlan& plan, const Epilogue& epilogue) {
  return plan.tensor_cores && !plan.portable && !plan.shape.swapped() && !plan.shape.grouped() &&
         epilogue.scale.row_stride == 0 && epilogue.bias.row_stride == 0 &&
         (epilogue.scale_comes_first || epilogue.activation.kind == ActivationKind::kNone);
}

bool gpu_fuses(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  // The two ways round differently, and the family of tiles depends on the number of rows.
  if (options.batch_invariant || options.kernel == kFewRowsName) return false;
  return applies_scale(plan_gpu_gemm(problem, gpu, options), problem.epilogue);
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
