#include "plan/gemm/gpu_plan.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "plan/gemm/cost_model.h"
#include "plan/gemm/grouped_route.h"
#include "plan/gemm/tma_layout.h"
#include "plan/gemm/weight_form.h"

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
  HopperShape& shape = plan.shape;
  if (!a.quantized() && !b.quantized() && !a.global_scale.present() && !b.global_scale.present()) return;
  shape.family = Family::kScaled;
  shape.b_scale_run = scale_run(b, problem.b_up);
  if (is_float8(shape.dtype))
    shape.store_type = problem.out.dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBfloat16;
}

uint8_t alignment_of(const Matrix& matrix) {
  return pitch_alignment(std::max(matrix.row_stride, matrix.column_stride), matrix.dtype);
}

struct Feed {
  Major major;
  uint8_t alignment;
};

// Leaves the operand in place if TMA can read it there, and otherwise makes room for a copy.
Feed plan_feed(const Operand& operand, const Matrix& up, const StagedShape& shape, Staging& staging,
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

// The two ways to the tensor cores: through swapped tiles, or with copies made first where they are needed.
struct Routes {
  WeightForm swapped = WeightForm::kNone;
  std::optional<Arithmetic> staged;

  // Swapped tiles read B again for every 64 rows, so with enough rows one pass to a copy is cheaper.
  bool prefers_swapped(int64_t rows) const {
    if (swapped == WeightForm::kNone) return false;
    return !staged || staged->dtype == Dtype::kFloat32 || rows <= (is_fp4(swapped) ? 512 : 256);
  }
};

Routes routes_for(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const bool grouped = problem.groups.present();
  if (!gpu.hopper || problem.k == 0 || !(grouped ? fits_grouped_scheduler(problem) : fits_32_bits(problem)))
    return {};
  const WeightForm form = problem.b.quantized() ? weight_form(problem) : WeightForm::kNone;
  if (grouped) {
    const auto arithmetic = choose_arithmetic(problem, options);
    return {form, arithmetic && suits_groups(problem, *arithmetic) ? arithmetic : std::nullopt};
  }
  // The routes round differently, unless all that B needs is transposing.
  if (options.batch_invariant && form != WeightForm::kNone && form != WeightForm::kFp8Transposed)
    return {form};
  return {form, choose_arithmetic(problem, options)};
}

// Everything but the configuration.
GpuGemmPlan plan_layouts(const GemmProblem& problem, const Gpu& gpu, const Options& options,
                         const Routes& routes, bool swapped) {
  GpuGemmPlan plan;
  HopperShape& shape = plan.shape;
  shape.sm_limit = usable_sms(gpu, options.num_sms);
  const auto arithmetic = swapped ? Arithmetic{problem.a.values.dtype} : routes.staged;
  if (!arithmetic) return plan;

  plan.tensor_cores = true;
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
    shape.b_scale_words = scale_words(problem.b, problem.k, routes.swapped);
  } else if (problem.quantized()) {
    plan_scales(problem, plan);
  }

  const Feed a = plan_feed(problem.a, {}, staged_a_shape(problem, shape), plan.a_staging, plan);
  const Feed b = swapped ? Feed{routes.swapped == WeightForm::kFp8Transposed ? Major::kMn : Major::kK,
                                alignment_of(problem.b.values)}
                         : plan_feed(problem.b, problem.b_up.values, staged_b_shape(problem, shape),
                                     plan.b_staging, plan);
  shape.rows = row_source(problem, shape);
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

bool forces_quantizing(const Options& options) {
  return options.kernel.starts_with(name_of(Family::kScaled, Role::kQuantizing));
}

}  // namespace

GpuGemmPlan plan_gpu_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  // A quantising kernel is forced only on the one product of a layer that it can run.
  const bool chooses = options.kernel.empty() || (problem.groups.present() && !problem.out_scales.present() &&
                                                  forces_quantizing(options));
  if (chooses || options.kernel == kFallbackName) {
    const Routes routes = chooses ? routes_for(problem, gpu, options) : Routes{};
    GpuGemmPlan plan = plan_layouts(problem, gpu, options, routes, routes.prefers_swapped(problem.m));
    if (plan.tensor_cores) plan.config = best_config(plan.shape, gpu);
    return plan;
  }
  for (const GpuGemmPlan& plan : gpu_gemm_plans(problem, gpu, options)) {
    if (name_of(plan.config) == options.kernel) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this product");
}

std::vector<GpuGemmPlan> gpu_gemm_plans(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const Routes routes = routes_for(problem, gpu, options);
  const bool preferred = routes.prefers_swapped(problem.m);
  std::vector<GpuGemmPlan> plans;
  for (const bool swapped : {preferred, !preferred}) {
    if (swapped ? routes.swapped == WeightForm::kNone : !routes.staged) continue;
    GpuGemmPlan plan = plan_layouts(problem, gpu, options, routes, swapped);
    for (const Ranked& ranked : ranked_configs(plan.shape, gpu)) {
      plan.config = ranked.config;
      plans.push_back(plan);
    }
  }
  return plans;
}

bool gpu_gemm_quantizes_result(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  const auto arithmetic = routes_for(problem, gpu, options).staged;
  if (!arithmetic || !suits_quantizing_tile(problem, *arithmetic)) return false;
  if (!options.kernel.empty()) return forces_quantizing(options);

  const auto time_of = [&](const GemmProblem& product) {
    const GpuGemmPlan plan = plan_gpu_gemm(product, gpu, options);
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
    kernels.push_back({name_of(plan.config), estimate_microseconds(plan.shape, plan.config, gpu)});
  kernels.push_back({std::string(kFallbackName)});
  return kernels;
}

}  // namespace ridgeline
