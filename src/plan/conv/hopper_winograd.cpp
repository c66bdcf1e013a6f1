#include "plan/conv/hopper_winograd.h"

#include <algorithm>
#include <tuple>

#include "core/error.h"

namespace ridgeline::paired {
namespace {

// In microseconds, from an H100's times. A product is one point of one slab, for one filter of a tile.
constexpr double kLaunch = 4.5;
constexpr double kProduct = 8.8e-3;
constexpr double kUnsharedSlowdown = 1.05;
constexpr double kResultFilter = 10e-3;
constexpr double kTransformedByte = 0.7e-6;

}  // namespace

std::string Config::name() const {
  return concatenate(kSquareSide, 'x', kSquareSide, 'x', width, cluster_size > 1 ? " multicast" : "");
}

Staged stage(const ConvProblem& problem, std::byte* workspace) {
  Windows stored = problem.windows;
  const bool doubles_pixels = stored.upsample == 2;
  if (doubles_pixels) {
    stored.upsample = 1;
    stored.down.input /= 2;
    stored.across.input /= 2;
  }
  const ReadableImages images = readable_images(stored, workspace);
  const Dims shape = transformed_shape(problem.filters, stored.channels);
  const bool transforms = problem.transformed == nullptr;
  const Matrix transformed{transforms ? workspace + images.copy.bytes() : problem.transformed, stored.x.dtype,
                           shape[1], 1};
  return {images, doubles_pixels, transformed, transforms,
          images.copy.bytes() + (transforms ? shape[0] * shape[1] * size_of(stored.x.dtype) : 0)};
}

std::vector<Config> ranked_configs(const ConvProblem& problem, const Gpu& gpu, int sm_limit) {
  const Windows& windows = problem.windows;
  const int squares = Squares(windows).count();
  const Dims shape = transformed_shape(problem.filters, windows.channels);
  const auto products = static_cast<double>(ceil_div(windows.channels, kSlabChannels) *
                                            (kPhases * kPhasePoints - (repeats_lines(windows) ? 1 : 0)));
  std::vector<Config> configs;
  for (const int width : kWidths) {
    for (const int size : {1, 2}) {
      const int64_t steps = ceil_div(problem.filters, width) * ceil_div(squares, size);
      const auto clusters =
          static_cast<int>(std::min<int64_t>(steps, std::min(gpu.resident_clusters[size], sm_limit / size)));
      if (clusters == 0 || squares < size) continue;
      const double tile = width * (products * kProduct * (size > 1 ? 1 : kUnsharedSlowdown) + kResultFilter);
      configs.push_back({width, size, clusters,
                         kLaunch + static_cast<double>(2 * shape[0] * shape[1]) * kTransformedByte +
                             static_cast<double>(ceil_div(steps, clusters)) * tile});
    }
  }
  std::ranges::sort(configs, {}, [](const Config& config) {
    return std::tuple(config.microseconds, config.width, config.cluster_size);
  });
  return configs;
}

}  // namespace ridgeline::paired
