#include "plan/conv/gpu_plan.h"

#include <algorithm>

#include "core/error.h"
#include "plan/runs.h"

namespace ridgeline {
namespace {

constexpr std::array<std::string_view, 4> kRouteNames = {"fallback", "depthwise", "implicit", "unfolded"};
constexpr int kUnitBytes = 16;
constexpr int64_t kMostIn32Bits = (int64_t{1} << 31) - (1 << 20);

std::string_view name_of(ConvRoute route) { return kRouteNames[static_cast<size_t>(route)]; }

int64_t stage_channels(const Windows& windows) { return kStageDepthBytes / size_of(windows.x.dtype); }

// The step from a pixel to the next, if it is the same at the end of a row.
std::optional<int64_t> pixel_stride(const Matrix& images, int64_t height, int64_t width) {
  if (width == 1) return images.batch_strides.inner;
  if (height == 1 || images.batch_strides.inner == width * images.row_stride) return images.row_stride;
  return std::nullopt;
}

std::optional<int64_t> pixel_stride(const Matrix& results, const Windows& windows) {
  return pixel_stride(results, windows.down.output, windows.across.output);
}

bool images_make_one_matrix(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  const auto continues = [&](const Matrix& results) {
    return results.batch_strides.outer == windows.per_image() * pixel_stride(results, windows).value_or(0);
  };
  return windows.images == 1 ||
         std::ranges::all_of(std::array{problem.out, problem.epilogue.bias, problem.epilogue.residual},
                             continues);
}

bool tma_can_slide(const WindowAxis& axis) {
  const auto in_a_byte = [](int64_t corner) { return corner >= -128 && corner < 128; };
  return axis.stride <= 8 && in_a_byte(-axis.padding) && in_a_byte(axis.last_from_end()) &&
         (axis.taps - 1) * axis.dilation < 256 && axis.input < kMostIn32Bits;
}

bool tma_can_read(const Windows& windows) {
  const Matrix& x = windows.x;
  const bool broadcast = (windows.images > 1 && x.batch_strides.outer == 0) ||
                         (windows.down.input > 1 && x.batch_strides.inner == 0);
  // Past its last channel a stage must find zeros, and not the next group.
  return windows.upsample == 1 && !broadcast &&
         (windows.groups == 1 || windows.channels % stage_channels(windows) == 0) &&
         tma_addressable(x, windows.across.input, windows.groups * windows.channels);
}

// One window for each pixel.
Windows pixels_of(Windows windows) {
  for (WindowAxis* axis : {&windows.down, &windows.across})
    *axis = {.input = axis->input, .output = axis->input};
  return windows;
}

// One window for each filter, which covers it.
Windows filters_of(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  return {.images = windows.groups * problem.filters,
          .channels = windows.channels,
          .down = {.input = windows.down.taps, .taps = windows.down.taps},
          .across = {.input = windows.across.taps, .taps = windows.across.taps},
          .x = problem.weight};
}

// With a row for each filter. Absent unless TMA can read it so.
Matrix weight_in_place(const ConvProblem& problem, int64_t tap_pitch) {
  const Windows& windows = problem.windows;
  const Matrix& weight = problem.weight;
  const Matrix rows{weight.data, weight.dtype, weight.batch_strides.outer, 1};
  const bool dense =
      tap_pitch == windows.channels && (windows.channels == 1 || weight.column_stride == 1) &&
      (windows.taps() == 1 || pixel_stride(weight, windows.down.taps, windows.across.taps) == tap_pitch);
  return dense && tma_addressable(rows, windows.groups * problem.filters, windows.depth()) ? rows : Matrix{};
}

// Its rows start on sectors, or on cache lines once they are longer than one.
Unfolding unfolding_of(const Windows& source, int64_t tap_pitch, std::byte* destination) {
  const int64_t depth = source.taps() * tap_pitch;
  const int64_t line = stage_channels(source);
  return {source, tap_pitch, round_up(depth, depth < line ? line / 4 : line), destination};
}

bool suits(ConvRoute route, const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  const Windows& windows = problem.windows;
  if (route == ConvRoute::kFallback) return true;
  if (route == ConvRoute::kDepthwise)
    return problem.depthwise() && windows.count() < kMostIn32Bits / (windows.groups * problem.filters);
  if (!gpu.hopper || windows.channels == 0 || windows.down.input == 0 || windows.across.input == 0 ||
      (windows.x.dtype == Dtype::kFloat32 && !options.allow_tf32) || windows.count() > kMostIn32Bits ||
      !pixel_stride(problem.out, windows) || !pixel_stride(problem.epilogue.residual, windows))
    return false;
  if (route == ConvRoute::kImplicit && !(tma_can_slide(windows.down) && tma_can_slide(windows.across)))
    return false;
  const auto [copies, _, product] = as_product(problem, route, placeholder_address());
  const int64_t units = (copies[0].elements() + copies[1].elements()) * size_of(windows.x.dtype) / kUnitBytes;
  // The copying kernel may round the count of windows up to twice itself.
  return 2 * units < kMostIn32Bits &&
         plan_gpu_gemm(product, gpu, {.allow_tf32 = options.allow_tf32}).tensor_cores;
}

// The best first.
std::vector<ConvRoute> routes_for(const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  if (problem.algorithm == ConvAlgorithm::kWinograd)
    fail(Failure::kInvalidValue, "algorithm is 'winograd', but on a GPU must be 'auto' or 'direct'");
  std::vector routes = {ConvRoute::kDepthwise, ConvRoute::kImplicit, ConvRoute::kUnfolded,
                        ConvRoute::kFallback};
  // An implicit product gives every tap whole stages, which a few channels would leave mostly empty.
  if (2 * problem.windows.channels < stage_channels(problem.windows)) std::swap(routes[1], routes[2]);
  std::erase_if(routes, [&](ConvRoute route) { return !suits(route, problem, gpu, options); });
  return routes;
}

}  // namespace

bool has_runs_of_channels(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  return problem.filters == 1 && windows.groups % kRunValues == 0 && windows.taps() <= kMostRunTaps &&
         has_whole_runs(windows.x, windows.x.dtype) && has_whole_runs(problem.out, windows.x.dtype);
}

ConvAsProduct as_product(const ConvProblem& problem, ConvRoute route, std::byte* workspace) {
  const Windows& windows = problem.windows;
  const Dtype dtype = windows.x.dtype;
  const bool implicit = route == ConvRoute::kImplicit;
  const int64_t tap_pitch = implicit ? round_up(windows.channels, stage_channels(windows)) : windows.channels;
  const int64_t matrices = images_make_one_matrix(problem) ? 1 : windows.images;
  ConvAsProduct lowered{.windows = windows,
                        .product = {.m = windows.count() / matrices,
                                    .n = problem.filters,
                                    .k = windows.taps() * tap_pitch,
                                    .batch_sizes = {windows.groups, matrices},
                                    .out = problem.out,
                                    .epilogue = problem.epilogue}};
  GemmProblem& product = lowered.product;
  const auto by_batch = [&](int64_t group_stride, int64_t image_stride) {
    return BatchIndex{windows.groups > 1 ? group_stride : 0, matrices > 1 ? image_stride : 0};
  };

  auto& [x_copy, weight_copy] = lowered.copies;
  if (implicit) {
    product.a.values = {placeholder_address(), dtype, product.k, 1};
    product.a_repeats =
        static_cast<int>(ceil_div(windows.taps(), windows.down.stride * windows.across.stride));
    if (!tma_can_read(windows)) {
      x_copy = unfolding_of(pixels_of(windows), tap_pitch, workspace);
      const int64_t pixel = windows.groups * tap_pitch;
      const int64_t row = windows.across.input * pixel;
      lowered.windows.x = {workspace, dtype, pixel, 1, {windows.down.input * row, row}};
      lowered.windows.channels = tap_pitch;
      lowered.windows.upsample = 1;
    }
  } else {
    x_copy = unfolding_of(windows, tap_pitch, workspace);
    const int64_t row = windows.groups * x_copy.pitch;
    product.a.values = {workspace, dtype, row, 1, by_batch(x_copy.pitch, product.m * row)};
  }

  Matrix& b = product.b.values = weight_in_place(problem, tap_pitch);
  product.b.settled = b.present() && (problem.weight_settled || x_copy.pitch > 0);
  if (!b.present()) {
    weight_copy = unfolding_of(filters_of(problem), tap_pitch, workspace + x_copy.bytes());
    b = {weight_copy.destination, dtype, weight_copy.pitch, 1};
  }
  b.batch_strides = by_batch(problem.filters * b.row_stride, 0);

  for (Matrix* results : {&product.out, &product.epilogue.bias, &product.epilogue.residual}) {
    results->row_stride = pixel_stride(*results, windows).value_or(0);
    results->batch_strides = by_batch(problem.filters * results->column_stride, results->batch_strides.outer);
  }
  return lowered;
}

GpuConvPlan plan_gpu_conv(const ConvProblem& problem, const Gpu& gpu, const Options& options) {
  for (const ConvRoute route : routes_for(problem, gpu, options)) {
    if (!options.kernel.empty() && !options.kernel.starts_with(name_of(route))) continue;
    GpuConvPlan plan{.route = route};
    plan.gemm.shape.sm_limit = usable_sms(gpu, options.num_sms);
    if (route < ConvRoute::kImplicit) return plan;
    const auto [copies, _, product] = as_product(problem, route, placeholder_address());
    Options of_product = options;
    of_product.kernel.remove_prefix(std::min(options.kernel.size(), name_of(route).size() + 1));
    plan.gemm = plan_gpu_gemm(product, gpu, of_product);
    plan.workspace_bytes = copies[0].bytes() + copies[1].bytes();
    if (plan.gemm.tensor_cores) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this convolution");
}

std::vector<KernelEstimate> gpu_conv_kernels(const ConvProblem& problem, const Gpu& gpu,
                                             const Options& options) {
  std::vector<KernelEstimate> kernels;
  for (const ConvRoute route : routes_for(problem, gpu, options)) {
    if (route < ConvRoute::kImplicit) {
      kernels.push_back({std::string(name_of(route))});
      continue;
    }
    auto products = gpu_gemm_kernels(as_product(problem, route, placeholder_address()).product, gpu, options);
    products.pop_back();  // Its fallback.
    for (const auto& [name, microseconds] : products)
      kernels.push_back({concatenate(name_of(route), ' ', name), microseconds});
  }
  return kernels;
}

}  // namespace ridgeline
