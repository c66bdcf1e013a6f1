#include "backend/webgpu/kernels/gemm_plan.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <tuple>

#include "core/arithmetic.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

// A rate is the multiply-adds that one core does in a microsecond, with enough workgroups to keep it busy.
// The rates and the costs below are those of an H100.
struct PlainRow {
  GemmConfig config;
  double rate;
};
constexpr PlainRow kPlainTiles[] = {
    {{128, 128, 16}, 1.5e5}, {{128, 64, 16}, 1.25e5}, {{64, 128, 16}, 1.25e5}, {kSmallestPlainConfig, 1.0e5}};

struct MatrixRow {
  MatrixTile tile;
  int k_steps;
  double rate;
};
constexpr MatrixRow kMatrixTiles[] = {{{2, 2, 4, 4}, 2, 0.8e6}, {{2, 2, 2, 2}, 4, 0.55e6}};

// A software adapter takes seconds to compile a larger tile, and runs it no faster.
constexpr MatrixRow kSoftwareTile{{2, 2, 2, 2}, 1, 1e7};

constexpr double kTileOverheadInK = 96;  // A tile's first load and its epilogue, as so many more values of K.
constexpr double kLoneWorkgroupSlowdown = 1.6;
constexpr double kReductionMicroseconds = 5;
constexpr double kPartialsPerCoreMicrosecond = 2000;
constexpr int64_t kLeastSplitK = 128;
constexpr int kMostSplits = 16;

double microseconds(const GemmConfig& config, const GemmSizes& sizes, double rate, int cores) {
  const double waves = static_cast<double>(ceil_div(config.tiles(sizes) * config.splits, cores));
  const double k = static_cast<double>(ceil_div(sizes.k, config.splits)) + kTileOverheadInK;
  const double multiplying =
      std::max(waves, kLoneWorkgroupSlowdown) * config.tile_m * config.tile_n * k / rate;
  if (config.splits == 1) return multiplying;
  const auto partials = static_cast<double>(sizes.batch * sizes.m * sizes.n) * config.splits;
  return multiplying + kReductionMicroseconds + partials / (kPartialsPerCoreMicrosecond * cores);
}

}  // namespace

int64_t GemmConfig::tiles(const GemmSizes& sizes) const {
  return sizes.batch * ceil_div(sizes.m, tile_m) * ceil_div(sizes.n, sizes.gated ? tile_n / 2 : tile_n);
}

// A launch asks for this, so it avoids the cost of a stream.
std::string GemmConfig::tile_name() const {
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), "%s %dx%dx%d", uses_matrices() ? "matrix" : "plain", tile_m, tile_n,
                tile_k);
  return text.data();
}

std::string GemmConfig::name() const {
  return splits == 1 ? tile_name() : concatenate(tile_name(), " split ", splits);
}

bool can_use_matrices(const Capabilities& device, bool half_operands) {
  return device.matrix && (half_operands || !device.matrix->half_operands);
}

std::vector<GemmConfig> gemm_configs(const GemmSizes& sizes, const Capabilities& device,
                                     const Options& options) {
  std::vector<GemmConfig> configs;
  const auto add = [&](GemmConfig config, double rate) {
    const int64_t partial_bytes = sizes.batch * sizes.m * round_up(sizes.n, 4) * 4;
    for (; config.splits <= kMostSplits; config.splits *= 2) {
      if (config.splits > 1 &&
          (options.batch_invariant || sizes.gated || sizes.k < config.splits * kLeastSplitK ||
           partial_bytes * config.splits > device.binding_bytes / 2))
        break;
      config.microseconds = microseconds(config, sizes, rate, device.cores);
      configs.push_back(config);
    }
  };
  const auto add_matrix = [&](const MatrixRow& row) {
    const auto& [tile, k_steps, rate] = row;
    const int fragment = device.matrix.value_or(MatrixShape{}).m;
    if (!can_use_matrices(device, sizes.half_operands)) return;
    add({tile.subgroups_m * tile.fragments_m * fragment, tile.subgroups_n * tile.fragments_n * fragment,
         k_steps * fragment, tile},
        rate);
  };
  std::ranges::for_each(kMatrixTiles, add_matrix);
  if (device.is_software) add_matrix(kSoftwareTile);
  for (const auto& [config, rate] : kPlainTiles) {
    // A thread's gate and up columns are in two different blocks of 64.
    if (!sizes.gated || config.tile_n == 128) add(config, rate);
  }
  // The two kernels round differently, so the sizes must not choose between them if bits are to be invariant.
  std::ranges::sort(configs, {}, [&](const GemmConfig& config) {
    return std::tuple(options.batch_invariant && !config.uses_matrices(), config.microseconds, -config.tile_m,
                      config.tile_k);
  });
  return configs;
}

}  // namespace ridgeline::webgpu
