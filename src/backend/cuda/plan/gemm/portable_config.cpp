#include "backend/cuda/plan/gemm/portable_config.h"

#include <algorithm>

#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/plan/gemm/weight_form.h"
#include "backend/cuda/plan/vectors.h"
#include "backend/plan.h"
#include "core/error.h"
#include "problem/gemm/problem.h"

namespace ridgeline {
namespace {

constexpr std::array kSplits = {1, 2, 3, 4, 6, 8, 12, 16};
constexpr int kFewestStagesInSplit = 4;

// In microseconds, set by hand from an H100's times. Only their proportions decide anything.
constexpr double kLaunch = 3;
constexpr double kSecondLaunch = 2.5;
constexpr double kLoadLatency = 0.9;
constexpr double kMultipliedBytesOnOneSm = 4.7e6;  // Rows x columns x bytes of K, in a microsecond.
constexpr double kResultsOnOneSm = 7e3;
constexpr double kMemoryShare = 0.85;
constexpr double kLoneWarpsSlowdown = 1.35;  // Four warps cannot hide one another's waits.

bool has_whole_scale_blocks(const Operand& operand, int64_t k) {
  return !operand.quantized() || operand.block_columns >= k || operand.block_columns % kMinScaleBlockK == 0;
}

int blocks_of(const GemmShape& shape, const PortableConfig& config) {
  return count_clusters(tile_grid(shape, config), {}).steps * config.splits;
}

}  // namespace

std::optional<Arithmetic> arithmetic_in_registers(const GemmProblem& problem) {
  const Operand& a = problem.a;
  const Operand& b = problem.b;
  const Dtype weights = b.values.dtype;
  if (weights == Dtype::kFloat8E5m2 || b.pairs_rows() || a.values.dtype == Dtype::kFloat32 ||
      !has_k_major_weights(problem) || !has_whole_scale_blocks(a, problem.k) ||
      !has_whole_scale_blocks(b, problem.k))
    return std::nullopt;
  return is_plain(a.values.dtype) ? Arithmetic{a.values.dtype}
                                  : Arithmetic{Dtype::kBfloat16, Staging::kUpcast};
}

int common_scale_block_k(const GemmProblem& problem) {
  int64_t block_k = kMaxScaleBlockK;
  for (const Operand* operand : {&problem.a, &problem.b}) {
    if (operand->quantized() && operand->block_columns < problem.k)
      block_k = std::gcd(block_k, operand->block_columns);
  }
  return static_cast<int>(block_k);
}

TileGrid tile_grid(const GemmShape& shape, const PortableConfig& config) {
  const PortableTile& tile = kPortableTiles[config.tile];
  return {.m = shape.m,
          .n = shape.n,
          .k_stages = ceil_div(shape.k, tile.stage_k_bytes / size_of(shape.dtype)),
          .batch_outer = shape.batch_outer,
          .batch_inner = shape.batch_inner,
          .tile_rows = tile.rows,
          .tile_columns = shape.gated ? tile.columns / 2 : tile.columns};
}

Matrix partial_sums_layout(const GemmShape& shape) {
  const int64_t pitch = round_up(shape.n, kVectorValues);
  const int64_t half = shape.m * pitch;
  return {nullptr, Dtype::kFloat32, pitch, 1, {shape.gated ? 2 * half : half, half}};
}

size_t partial_sums_bytes(const GemmShape& shape, const PortableConfig& config) {
  if (config.splits == 1) return 0;
  return round_up(partial_sums_layout(shape).batch_strides.outer * config.splits * sizeof(float),
                  kWorkspaceAlignment);
}

std::vector<PortableConfig> legal_portable_configs(const GemmShape& shape) {
  const bool may_split =
      !shape.batch_invariant && !shape.grouped() && shape.batch_outer * shape.batch_inner == 1;
  std::vector<PortableConfig> configs;
  for (int index = 0; index < kPortableTileCount; ++index) {
    const PortableTile& tile = kPortableTiles[index];
    if (tile.scaled() == (shape.family == Family::kDense)) continue;
    configs.push_back({index});
    const int stages = tile_grid(shape, configs.back()).k_stages;
    for (const int splits : kSplits) {
      if (!may_split || splits * kFewestStagesInSplit > stages ||
          blocks_of(shape, configs.back()) >= tile.blocks_per_sm * shape.sm_limit)
        break;
      if (splits > 1) configs.push_back({index, splits});
    }
  }
  return configs;
}

double estimate_microseconds(const GemmShape& shape, const PortableConfig& config, const Gpu& gpu) {
  const PortableTile& tile = kPortableTiles[config.tile];
  const int on_sm = ceil_div(blocks_of(shape, config), shape.sm_limit);
  const double stages = ceil_div(tile_grid(shape, config).k_stages, config.splits);
  const double results = tile.rows * tile.columns;
  const double arithmetic = on_sm *
                            (stages * results * tile.stage_k_bytes / (tile.share * kMultipliedBytesOnOneSm) +
                             results / kResultsOnOneSm) *
                            (on_sm * tile.threads() <= 128 ? kLoneWarpsSlowdown : 1);
  const double waits = ceil_div(on_sm, tile.blocks_per_sm) * (1 + stages / tile.stages) * kLoadLatency;
  const double bytes = (shape.b_bytes() * (shape.gated ? 2 : 1) +
                        1.0 * shape.m * (1.0 * shape.k / shape.a_repeats + shape.n) * size_of(shape.dtype)) *
                       shape.batch_outer * shape.batch_inner;
  const double bytes_per_microsecond = 1e-6 * kMemoryShare * gpu.bytes_per_second;
  const double memory = bytes / bytes_per_microsecond;
  const double merging =
      kSecondLaunch + 2 * static_cast<double>(partial_sums_bytes(shape, config)) / bytes_per_microsecond;
  // The shorter two of the arithmetic, latency and memory times are not wholly hidden by the longest.
  constexpr double kExposed = 0.1;
  return kLaunch + (1 - kExposed) * std::max({arithmetic, waits, memory}) +
         kExposed * (arithmetic + waits + memory) + (config.splits > 1 ? merging : 0);
}

std::string name_of(const PortableConfig& config, const GemmShape& shape) {
  const PortableTile& tile = kPortableTiles[config.tile];
  std::string name = concatenate("portable ",
                                 shape.swapped()  ? "upcasting "
                                 : shape.scaled() ? "scaled "
                                                  : "",
                                 tile.rows, 'x', tile.columns);
  if (config.splits > 1) name += concatenate(" split-k ", config.splits);
  return name;
}

}  // namespace ridgeline
