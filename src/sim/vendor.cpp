#include "sim/vendor.h"

#include <cmath>
#include <limits>

namespace ridgeline::sim {
namespace {

constexpr double kStepDepth = 64;
constexpr double kBlockSide = 128;
// cuBLAS at 4095 cubed against 4096 cubed, on an H100.
constexpr double kMisalignedSlowdown = 869.0 / 176.0;
// Not fitted: no fp32 product has been timed.
constexpr double kScalarShare = 0.75;

struct Tile {
  double rows;
  double columns;
};
constexpr Tile kTiles[] = {{16, 64}, {64, 64}, {64, 128}, {128, 128}, {128, 192}, {128, 256}};

double combined(double first, double second, double exponent) {
  const double larger = std::max(first, second);
  return larger *
         std::pow(std::pow(first / larger, exponent) + std::pow(second / larger, exponent), 1 / exponent);
}

double waves_of(double blocks, const Profile& device, double whole_waves) {
  const double waves = blocks / device.processors;
  return std::max(1.0, std::lerp(waves, std::ceil(waves), std::min(whole_waves, 1.0)));
}

struct Product {
  double count;
  double rows;
  double columns;
  double steps;
};

// The best of the tiles that such libraries have.
double product_microseconds(const Work& work, const Product& product, const Profile& device,
                            const ProductConstants& constants) {
  const double share = work.on_tensor_cores() ? constants.tensor_share : kScalarShare;
  const double rate =
      share * device.peak_for(work) / device.processors / (work.misaligned ? kMisalignedSlowdown : 1);
  const double memory = work.bytes() / (constants.memory_share * device.bytes_per_us);
  double best = std::numeric_limits<double>::infinity();
  for (const Tile& either : kTiles) {
    for (const auto [rows, columns] : {either, Tile{either.columns, either.rows}}) {
      const double tiles =
          product.count * std::ceil(product.rows / rows) * std::ceil(product.columns / columns);
      const double loaded =
          (std::min(rows, product.rows) + std::min(columns, product.columns)) * work.value_bytes;
      const double step = std::max({2 * rows * columns * kStepDepth / rate,
                                    loaded * kStepDepth / constants.feed_bytes, constants.shortest_step});
      for (const double splits : {1, 2, 4, 8}) {
        const double tile = std::ceil(product.steps / splits) * step +
                            constants.tile_end * rows * columns / (kBlockSide * kBlockSide);
        const double arithmetic = waves_of(tiles * splits, device, constants.whole_waves) * tile;
        best = std::min(best,
                        combined(arithmetic, memory, constants.overlap) + (splits > 1 ? constants.split : 0));
      }
    }
  }
  return constants.launch + best;
}

Product as_product(const Work& work) {
  const auto steps = [](double depth) { return std::ceil(depth / kStepDepth); };
  const auto size = [](int64_t count) { return static_cast<double>(count); };
  if (work.kind == Kind::kLinear)
    return {size(work.batch), size(work.rows), size(work.columns), steps(work.depth)};
  const double taps = size(work.taps_down) * size(work.taps_across);
  const double channels = size(work.depth) / size(work.groups);
  return {size(work.groups), work.results() / size(work.columns), size(work.columns) / size(work.groups),
          channels < kStepDepth ? steps(taps * channels) : taps * steps(channels)};
}

double attention_microseconds(const Work& work, const Profile& device, const AttentionConstants& constants) {
  const double share = work.on_tensor_cores() ? constants.tensor_share : kScalarShare;
  const double depth = std::lerp(work.depth, std::ceil(work.depth / kStepDepth) * kStepDepth,
                                 std::min(constants.head_multiple, 1.0));
  // A few queries of heads that share their keys share a tile, which is then half as high.
  const int64_t sharing_heads = work.heads / work.kv_heads;
  const bool few = work.rows * sharing_heads <= kBlockSide / 2;
  const double tiles = work.batch * (few ? work.kv_heads : work.heads * std::ceil(work.rows / kBlockSide));
  const double step = (few ? 0.5 : 1) * (4 * kBlockSide * kBlockSide * depth * device.processors /
                                             (share * device.peak_for(work)) +
                                         constants.softmax);
  const double blocks = std::ceil(work.columns / kBlockSide);
  const double seen = work.scores() / work.batch / work.heads / work.rows / work.columns;
  const double usual = work.causal ? std::min(blocks, seen * blocks + constants.causal_extra) : blocks;
  const double end = constants.tile_end * depth / kBlockSide;
  const double arithmetic =
      std::max(waves_of(tiles, device, constants.whole_waves) * (usual * step + end), blocks * step + end);
  return constants.launch +
         std::max(arithmetic, work.bytes() / (constants.memory_share * device.bytes_per_us));
}

double pass_microseconds(const Work& work, const Profile& device, const PassConstants& constants,
                         double for_rows = 0) {
  const double from_memory = work.bytes() / (constants.memory_share * device.bytes_per_us);
  const double from_cache = work.bytes() / (constants.cached_bytes * device.processors);
  const double memory =
      std::lerp(from_cache, from_memory, std::min(1.0, work.bytes() / std::max(device.cache_bytes, 1.0)));
  return constants.launch +
         combined(memory, work.results() / (constants.values * device.processors) + for_rows, 4);
}

double pass_microseconds(const Work& work, const Profile& device, const RowConstants& constants) {
  return pass_microseconds(
      work, device, constants.pass,
      work.columns / constants.row_values + work.rows * constants.row / device.processors);
}

}  // namespace

double vendor_microseconds(const Work& work, const Profile& device, const VendorConstants& constants) {
  switch (work.kind) {
    case Kind::kUnknown: return 0;
    case Kind::kLinear: return product_microseconds(work, as_product(work), device, constants.linear);
    case Kind::kConv:
      // Depthwise layers have kernels of their own, which reach about half of the floor.
      if (work.groups > 1 && work.groups == work.depth) return 2 * device.floor_us(work);
      return product_microseconds(
          work, as_product(work), device,
          class_of(work) == Class::kConv1x1 ? constants.conv_1x1 : constants.conv_3x3);
    case Kind::kAttention:
      return attention_microseconds(work, device, work.flash2 ? constants.flash2 : constants.cudnn);
    case Kind::kSoftmax:
    case Kind::kRowNorm: return pass_microseconds(work, device, constants.row_norm);
    case Kind::kGroupNorm: return pass_microseconds(work, device, constants.group_norm);
    case Kind::kBatchNorm: return pass_microseconds(work, device, constants.batch_norm);
    case Kind::kReduction: return pass_microseconds(work, device, constants.reduction);
    default: return pass_microseconds(work, device, constants.elementwise[static_cast<size_t>(work.access)]);
  }
}

}  // namespace ridgeline::sim
