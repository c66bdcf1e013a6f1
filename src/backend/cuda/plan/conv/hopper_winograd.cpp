// The workspace layout and the cost model of the Winograd convolution on Hopper.
#include "backend/cuda/plan/conv/hopper_winograd.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ridgeline::paired {
namespace {

// These times are in microseconds, from an H100's. kGemmStep is the time for one Winograd point of one
// swizzle atom of channels, for one filter of a tile.
constexpr double kLaunch = 3.0;
constexpr double kGemmStep = 8.6e-3;
// A narrow tile is bound by shared memory, where reading the inputs costs as much as this many more filters.
constexpr double kInputWidth = 60;
constexpr double kTile = 4.5;
constexpr double kTransformedByte = 0.5e-6;

}  // namespace

std::string Config::name() const { return concatenate(kSquareSide, 'x', kSquareSide, 'x', width); }

Staged stage(const ConvProblem& problem, std::byte* workspace) {
  Windows stored = problem.windows;
  const bool doubles_pixels = stored.upsample == 2;
  if (doubles_pixels) {
    stored.upsample = 1;
    stored.along_h.input /= 2;
    stored.along_w.input /= 2;
  }
  const ReadableImages images = readable_images(stored, workspace);
  const Dims shape = transformed_shape(problem.filters, stored.channels, stored.along_t.filter_size);
  const bool transforms = problem.transformed == nullptr;
  const Matrix transformed{transforms ? workspace + images.copy.bytes() : problem.transformed, stored.x.dtype,
                           shape[1], 1};
  return {images, doubles_pixels, transformed, transforms,
          images.copy.bytes() + (transforms ? shape[0] * shape[1] * size_of(stored.x.dtype) : 0)};
}

std::vector<Config> ranked_configs(const ConvProblem& problem, int sm_limit) {
  const Windows& windows = problem.windows;
  const int squares = Squares(windows).count();
  const Dims shape = transformed_shape(problem.filters, windows.channels, windows.along_t.filter_size);
  const auto points = static_cast<double>(windows.along_t.filter_size *
                                          (kPhases * kPhasePoints - (repeats_lines(windows) ? 1 : 0)));
  std::vector<Config> configs;
  for (const int width : kWidths) {
    const int64_t tiles = ceil_div(problem.filters, width) * squares;
    const double atoms = static_cast<double>(ceil_div(windows.channels, kAtomChannels)) -
                         (width <= kWidestSkipping && ends_in_half_atom(windows) ? 0.5 : 0);
    const double step = std::max<double>(width, kInputWidth + width / 2.0) * kGemmStep;
    const auto blocks = static_cast<int>(std::min<int64_t>(tiles, sm_limit));
    configs.push_back({width, blocks,
                       kLaunch + static_cast<double>(2 * shape[0] * shape[1]) * kTransformedByte +
                           static_cast<double>(ceil_div(tiles, blocks)) * (atoms * points * step + kTile)});
  }
  std::ranges::sort(configs, {},
                    [](const Config& config) { return std::pair(config.microseconds, config.width); });
  return configs;
}

}  // namespace ridgeline::paired
