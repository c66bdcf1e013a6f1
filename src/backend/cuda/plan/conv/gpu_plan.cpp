// Lists the routes that can run a convolution on a GPU, in order of preference.
#include "backend/cuda/plan/conv/gpu_plan.h"

#include <algorithm>

#include "backend/cuda/plan/conv/as_gemm.h"
#include "backend/cuda/plan/conv/compact.h"
#include "backend/cuda/plan/gemm/cost_model.h"
#include "backend/cuda/plan/vectors.h"
#include "core/error.h"

namespace ridgeline {
namespace {

constexpr std::array<std::string_view, 7> kRouteNames = {
    "fallback", "depthwise", "wide-depthwise", "few-channels", "winograd", "implicit", "unfolded"};
constexpr int kUnitBytes = 16;
constexpr int64_t kMostIn32Bits = (int64_t{1} << 31) - (1 << 20);

std::string_view name_of(ConvRoute route) { return kRouteNames[static_cast<size_t>(route)]; }

bool is_gemm(ConvRoute route) { return route >= ConvRoute::kImplicit; }

ConvAsGemm planned_gemm(const ConvProblem& problem, ConvRoute route) {
  return as_gemm(problem, route == ConvRoute::kImplicit, placeholder_address());
}

bool tma_can_slide(const WindowAxis& axis) {
  const auto in_a_byte = [](int64_t corner) { return corner >= -128 && corner < 128; };
  return axis.stride <= 8 && in_a_byte(-axis.padding) && in_a_byte(axis.last_from_end()) &&
         (axis.filter_size - 1) * axis.dilation < 256 && axis.input < kMostIn32Bits;
}

// The im2col kernel may round the count of windows up to twice itself, and indexes in 32 bits.
bool can_copy(size_t bytes) { return 2 * bytes / kUnitBytes < kMostIn32Bits; }

bool suits_squares(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  return windows.groups == 1 && size_of(windows.x.dtype) == 2 && problem.filters < kMostIn32Bits &&
         Squares(windows).count() * ceil_div(problem.filters, paired::kInterleavedFilters) < kMostIn32Bits;
}

bool suits_wide_depthwise(const ConvProblem& problem) {
  constexpr int kOverhang = 8;
  constexpr int kFewestChannels = 32;
  const Windows& windows = problem.windows;
  const auto& [along_h, along_w] = std::pair(windows.along_h, windows.along_w);
  const auto is_whole = [&](const Matrix& results) {
    return has_whole_vectors(results, windows.x.dtype) &&
           CompactImages::suit(results, along_h.output, along_w.output, windows.groups);
  };
  return size_of(windows.x.dtype) == 2 && windows.groups >= kFewestChannels && has_channel_vectors(problem) &&
         CompactWindows::suit(problem, kOverhang) && is_whole(problem.out) &&
         is_whole(problem.epilogue.residual) && along_h.filter_size == along_w.filter_size &&
         along_h.stride == along_w.stride && along_h.dilation == 1 && along_w.dilation == 1 &&
         ((along_h.filter_size == 7 && along_h.stride == 1) ||
          (along_h.filter_size == 5 && along_h.stride <= 2));
}

bool suits_few_channels(const ConvProblem& problem, const Gpu& gpu) {
  const int room = gpu.hopper ? kHalfSharedBytes : kPortableSharedBytes;
  const Windows& windows = problem.windows;
  return suits_squares(problem) && !windows.span_frames() &&
         windows.channels <= FewChannelsLayout::kChannels && CompactWindows::suit(problem, kSquareSide) &&
         std::max(patch_side(windows.along_h), patch_side(windows.along_w)) < room &&
         FewChannelsLayout(windows).total <= room;
}

bool suits(ConvRoute route, const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  const Windows& windows = problem.windows;
  if (route == ConvRoute::kFallback) return true;
  if (route == ConvRoute::kDepthwise || route == ConvRoute::kWideDepthwise)
    return problem.depthwise() && (route == ConvRoute::kDepthwise || suits_wide_depthwise(problem)) &&
           windows.count() < kMostIn32Bits / (windows.groups * problem.filters);
  if (windows.channels == 0 || windows.along_h.input == 0 || windows.along_w.input == 0 ||
      windows.count() > kMostIn32Bits)
    return false;
  if (route == ConvRoute::kFewChannels) return suits_few_channels(problem, gpu);
  if (route == ConvRoute::kWinograd) {
    return gpu.hopper && problem.algorithm != ConvAlgorithm::kDirect && windows.suit_winograd() &&
           suits_squares(problem) && can_copy(paired::stage(problem, placeholder_address()).workspace_bytes);
  }
  if ((windows.x.dtype == Dtype::kFloat32 && !options.allow_tf32) || !has_even_results(problem)) return false;
  if (route == ConvRoute::kImplicit && !(tma_can_slide(windows.along_h) && tma_can_slide(windows.along_w)))
    return false;
  const ConvAsGemm lowered = planned_gemm(problem, route);
  return can_copy(lowered.workspace_bytes) &&
         plan_gpu_gemm(lowered.gemm, gpu, {.allow_tf32 = options.allow_tf32}).tensor_cores;
}

// Whether Winograd should be chosen over `other`, the best of the other routes.
bool prefers_winograd(const ConvProblem& problem, ConvRoute other, const Gpu& gpu, const Options& options) {
  if (problem.algorithm == ConvAlgorithm::kWinograd) return true;
  // The cost model's choice would depend on the batch size.
  if (options.batch_invariant || other != ConvRoute::kImplicit) return false;
  const GpuGemmPlan direct =
      plan_gpu_gemm(planned_gemm(problem, other).gemm, gpu, {.num_sms = options.num_sms});
  return paired::ranked_configs(problem, direct.shape.sm_limit)[0].microseconds <
         estimate_microseconds(direct.shape, direct.config, gpu);
}

// Returns the routes that can run the problem, the best first.
std::vector<ConvRoute> routes_for(const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  std::vector routes = {ConvRoute::kWideDepthwise, ConvRoute::kDepthwise, ConvRoute::kFewChannels,
                        ConvRoute::kImplicit,      ConvRoute::kUnfolded,  ConvRoute::kFallback};
  // An implicit GEMM gives every filter position whole stages of K, which a few channels would leave mostly
  // empty.
  if (2 * problem.windows.channels < stage_channels(problem.windows)) std::swap(routes[3], routes[4]);
  std::erase_if(routes, [&](ConvRoute route) { return !suits(route, problem, gpu, options); });
  if (suits(ConvRoute::kWinograd, problem, gpu, options))
    routes.insert(routes.begin() + (prefers_winograd(problem, routes[0], gpu, options) ? 0 : 1),
                  ConvRoute::kWinograd);
  return routes;
}

}  // namespace

bool has_channel_vectors(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  return problem.filters == 1 && windows.groups % kVectorValues == 0 &&
         windows.filter_area() <= kMaxVectorizedFilterArea && CompactWindows::suit(problem, kStripRows) &&
         has_whole_vectors(windows.x, windows.x.dtype);
}

GpuConvPlan plan_gpu_conv(const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  for (const ConvRoute route : routes_for(problem, gpu, options)) {
    if (!options.kernel.empty() && !options.kernel.starts_with(name_of(route))) continue;
    Options within_route = options;
    within_route.kernel.remove_prefix(std::min(options.kernel.size(), name_of(route).size() + 1));
    GpuConvPlan plan{.route = route};
    const int sm_limit = plan.gemm.shape.sm_limit = usable_sms(gpu, options.num_sms);
    if (route == ConvRoute::kWinograd) {
      plan.workspace_bytes = paired::stage(problem, placeholder_address()).workspace_bytes;
      for (const paired::Config& config : paired::ranked_configs(problem, sm_limit)) {
        plan.winograd = config;
        if (within_route.kernel.empty() || within_route.kernel == config.name()) return plan;
      }
      continue;
    }
    if (!is_gemm(route)) return plan;
    const ConvAsGemm lowered = planned_gemm(problem, route);
    plan.gemm = plan_gpu_gemm(lowered.gemm, gpu, within_route);
    plan.workspace_bytes = lowered.workspace_bytes + plan.gemm.workspace_bytes;
    if (plan.gemm.tensor_cores) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this convolution");
}

bool gpu_fuses(const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  if (options.batch_invariant) return false;
  const GpuConvPlan plan = plan_gpu_conv(problem, gpu, options);
  return is_gemm(plan.route) && applies_scale(plan.gemm, planned_gemm(problem, plan.route).gemm.epilogue);
}

std::vector<KernelEstimate> gpu_conv_kernels(const ConvProblem& problem, const Gpu& gpu,
                                             const Options& options) {
  std::vector<KernelEstimate> kernels;
  for (const ConvRoute route : routes_for(problem, gpu, options)) {
    const auto add = [&](const std::string& name, double microseconds) {
      kernels.push_back({concatenate(name_of(route), ' ', name), microseconds});
    };
    if (route == ConvRoute::kWinograd) {
      for (const auto& config : paired::ranked_configs(problem, usable_sms(gpu, options.num_sms)))
        add(config.name(), config.microseconds);
    } else if (is_gemm(route)) {
      auto gemms = gpu_gemm_kernels(planned_gemm(problem, route).gemm, gpu, options);
      gemms.pop_back();  // Leave out the GEMM's fallback kernel.
      for (const auto& [name, microseconds] : gemms) add(name, microseconds);
    } else {
      kernels.push_back({std::string(name_of(route))});
    }
  }
  return kernels;
}

}  // namespace ridgeline
