// Models the vendor's GEMMs, convolutions, attention and memory-bound passes by their tiles and waves.
#include "sim/vendor.h"

#include <cmath>
#include <limits>

namespace ridgeline::sim {
namespace {

constexpr double kStepK = 64;
constexpr double kBlockSide = 128;
// The fraction of the peak that fp32 attention reaches. It is not fitted.
constexpr double kScalarShare = 0.75;
constexpr double kMinChannels = 4;  // cuDNN pads fewer channels up to this many.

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

struct Gemm {
  double count;
  double rows;
  double columns;
  double steps;
};

// Returns the time with the best of the tile shapes that such libraries have.
double gemm_microseconds(const Work& work, const Gemm& gemm, const Profile& device,
                         const GemmConstants& constants) {
  const double rate = constants.tensor_share * device.peak_for(work) / device.processors;
  const double memory = work.bytes() / (constants.memory_share * device.bytes_per_us);
  double best = std::numeric_limits<double>::infinity();
  for (const Tile& either : kTiles) {
    for (const auto [rows, columns] : {either, Tile{either.columns, either.rows}}) {
      const double tiles = gemm.count * std::ceil(gemm.rows / rows) * std::ceil(gemm.columns / columns);
      const double loaded = (std::min(rows, gemm.rows) + std::min(columns, gemm.columns)) * work.value_bytes;
      const double step = std::max({2 * rows * columns * kStepK / rate,
                                    loaded * kStepK / constants.load_bytes, constants.shortest_step});
      for (const double splits : {1, 2, 4, 8}) {
        const double end = constants.tile_end * rows * columns / (kBlockSide * kBlockSide);
        const double waves = waves_of(tiles * splits, device, constants.whole_waves);
        const double arithmetic =
            waves * std::ceil(gemm.steps / splits) * step + end * (1 + (waves - 1) * constants.later_ends);
        best = std::min(best,
                        combined(arithmetic, memory, constants.overlap) + (splits > 1 ? constants.split : 0));
      }
    }
  }
  return constants.launch + (work.stride > 1 ? constants.strided : 0) + best;
}

Gemm as_gemm(const Work& work) {
  const auto steps = [](double k) { return std::ceil(k / kStepK); };
  const auto size = [](int64_t count) { return static_cast<double>(count); };
  if (work.kind == Kind::kLinear)
    return {size(work.batch), size(work.rows), size(work.columns), steps(work.k)};
  const double filter_area = work.filter_volume();
  const double channels = std::max(size(work.k) / size(work.groups), kMinChannels);
  return {size(work.groups), work.results() / size(work.columns), size(work.columns) / size(work.groups),
          channels < kStepK ? steps(filter_area * channels) : filter_area * steps(channels)};
}

struct AttentionTile {
  double rows;
  double keys;
  double head_dim;
};

AttentionTile attention_tile(const Work& work) {
  const double multiple = work.flash2 && work.k <= kBlockSide ? 32 : 64;
  const double head_dim = std::ceil(work.k / multiple) * multiple;
  if (!work.flash2) return {kBlockSide, kBlockSide, head_dim};
  return {head_dim > 192 ? 64 : kBlockSide, head_dim > 64 ? 64 : kBlockSide, head_dim};
}

// The time for one tile of queries and one block of keys.
double attention_step(const Work& work, const Profile& device, const AttentionConstants& constants,
                      const MaskConstants& mask) {
  const auto [rows, keys, head_dim] = attention_tile(work);
  const double rate =
      (work.on_tensor_cores() ? constants.tensor_share : kScalarShare) * device.peak_for(work);
  const double matmuls =
      4 * head_dim * device.processors / rate * (head_dim > kBlockSide ? constants.wide_heads : 1);
  const double masking = work.masked ? (work.misaligned ? mask.misaligned : mask.aligned) : 0;
  return rows * keys * (matmuls + (constants.softmax + masking) / (kBlockSide * kBlockSide)) *
         (head_dim > work.k ? constants.padded_heads : 1) *
         (std::fmod(work.columns, keys) > 0 ? constants.ragged_keys : 1);
}

double attention_microseconds(const Work& work, const Profile& device, const AttentionConstants& constants,
                              const MaskConstants& mask) {
  const auto [rows, keys, head_dim] = attention_tile(work);
  // With few queries, the heads that share a KV head are packed into one tile.
  const int64_t sharing_heads = work.heads / work.kv_heads;
  const bool few = work.rows * sharing_heads <= kBlockSide / 2;
  const double tiles = work.batch * (few ? work.kv_heads : work.heads * std::ceil(work.rows / rows));
  const double step = (few ? constants.few_queries : 1) * attention_step(work, device, constants, mask);
  const double blocks = std::ceil(work.columns / keys);
  const double seen = work.scores() / work.batch / work.heads / work.rows / work.columns;
  const double usual =
      work.causal ? std::min(blocks, seen * blocks + constants.causal_extra * rows / keys) : blocks;
  const double end =
      constants.tile_end + (head_dim > kBlockSide ? constants.wide_result_end : constants.result_end) *
                               head_dim * rows / (kBlockSide * kBlockSide);
  const double memory = work.bytes() / (constants.memory_share * device.bytes_per_us);
  double best = std::numeric_limits<double>::infinity();
  for (const double splits : {1, 2, 4, 8, 16, 32}) {
    const double busy =
        waves_of(tiles * splits, device, constants.whole_waves) * (usual / splits * step + end) +
        (work.causal ? constants.causal_tail * blocks / splits * step : 0);
    const double arithmetic = std::max(busy, constants.lone_tile * (std::ceil(blocks / splits) * step + end));
    best =
        std::min(best, combined(arithmetic, memory, constants.overlap) + (splits > 1 ? constants.split : 0));
    if (!few && !work.flash2) break;
  }
  return constants.launch + best;
}

double uncached_share(const Work& work, const Profile& device) {
  return std::min(1.0, work.bytes() / std::max(device.cache_bytes, 1.0));
}

double pass_microseconds(const Work& work, const Profile& device, const PassConstants& constants,
                         double for_rows = 0) {
  const double from_memory = work.bytes() / (constants.memory_share * device.bytes_per_us);
  const double from_cache = work.bytes() / (constants.cached_bytes * device.processors);
  const double memory = std::lerp(from_cache, from_memory, uncached_share(work, device));
  const double values = work.kind == Kind::kConv ? work.flops() / 2 : work.results();
  return constants.launch + combined(memory, values / (constants.values * device.processors) + for_rows, 4);
}

double pass_microseconds(const Work& work, const Profile& device, const RowConstants& constants) {
  return pass_microseconds(work, device, constants.pass,
                           work.columns * std::lerp(1 / constants.cached_row_values, 1 / constants.row_values,
                                                    uncached_share(work, device)) +
                               work.rows * constants.row / device.processors);
}

double conv_microseconds(const Work& work, const Profile& device, const VendorConstants& constants) {
  if (work.is_depthwise()) return pass_microseconds(work, device, constants.depthwise);
  if (work.has_few_channels())
    return gemm_microseconds(work, as_gemm(work), device, constants.conv_few_channels);
  if (work.filter_size_d > 1 && work.k % static_cast<int>(kStepK) != 0 && !work.planes)
    return gemm_microseconds(work, as_gemm(work), device, constants.conv_3d_narrow);
  const bool pointwise = class_of(work) == Class::kConv1x1;
  const double gemm =
      gemm_microseconds(work, as_gemm(work), device, pointwise ? constants.conv_1x1 : constants.conv_3x3);
  if (!work.planes || (pointwise && work.stride == 1)) return gemm;
  const Work copies{.kind = Kind::kCopy,
                    .columns = static_cast<int64_t>(std::min(work.bytes(), 0x1p60) / 2),
                    .moved_bytes = static_cast<int64_t>(std::min(work.bytes(), 0x1p60) * 2)};
  return gemm + pass_microseconds(copies, device, constants.conv_layout);
}

const GemmConstants& linear_constants(const Work& work, const VendorConstants& constants) {
  if (!work.on_tensor_cores()) return constants.linear_fp32;
  if (work.misaligned) return work.odd ? constants.linear_odd : constants.linear_misaligned;
  if (work.older_kernel) return constants.linear_misaligned;
  constexpr int kTall = 32;
  if (work.value_bytes == 2 && work.batch == 1 && work.rows / kTall >= work.columns + work.k)
    return constants.linear_tall;
  return work.batch > 1 && work.value_bytes == 2 && std::min(work.k, work.columns) <= kBlockSide
             ? constants.linear_batched
             : constants.linear;
}

}  // namespace

double vendor_microseconds(const Work& work, const Profile& device, const VendorConstants& constants) {
  if (work.is_pass() && work.variant != Variant::kUsual)
    return pass_microseconds(work, device, constants.variants[static_cast<size_t>(work.variant) - 1]);
  switch (work.kind) {
    case Kind::kLinear:
      return gemm_microseconds(work, as_gemm(work), device, linear_constants(work, constants));
    case Kind::kConv: return conv_microseconds(work, device, constants);
    case Kind::kAttention:
      return attention_microseconds(work, device, work.flash2 ? constants.flash2 : constants.cudnn,
                                    constants.mask);
    case Kind::kSoftmax: return pass_microseconds(work, device, constants.softmax);
    case Kind::kRowNorm: return pass_microseconds(work, device, constants.row_norm);
    case Kind::kGroupNorm: return pass_microseconds(work, device, constants.group_norm);
    case Kind::kBatchNorm:
      return work.planes ? pass_microseconds(work, device, constants.batch_norm_planes)
                         : pass_microseconds(work, device, constants.batch_norm);
    case Kind::kReduction: return pass_microseconds(work, device, constants.reduction);
    default: {
      const PassConstants& pass = constants.elementwise[static_cast<size_t>(work.access)];
      return pass_microseconds(work, device, pass) + (work.batch - 1) * pass.launch;
    }
  }
}

}  // namespace ridgeline::sim
