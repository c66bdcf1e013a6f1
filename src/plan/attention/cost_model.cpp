#include "plan/attention/cost_model.h"

#include <algorithm>
#include <cmath>

namespace ridgeline {
namespace {

// Set by hand from an H100's times.
constexpr double kLaunch = 3;
constexpr double kMergeLaunch = 2;
constexpr double kCyclesPerMicrosecond = 1650;
constexpr double kBlockCycles = 250;  // Beside those that grow with the block.
constexpr double kItemCycles = 1200;
constexpr double kSmBytesPerCycle = 40;
// Lengths in device memory may be uneven, and the longest item then decides. This share of it is added.
constexpr double kUnevenness = 0.05;

// For each 32 scores of a warp, the tensor cores take a cycle for each 16 columns, and the softmax about ten.
double block_cycles(const AttentionTile& tile, bool one_consumer) {
  constexpr double kSoftmax = 10;
  const double products = (tile.depth + tile.value_depth) / 16.0;
  const double each = one_consumer ? products / 2 + kSoftmax : 2 * std::max(products, kSoftmax);
  return std::max(kBlockCycles + each * tile.keys / 2,
                  (tile.key_bytes() + tile.value_bytes()) / kSmBytesPerCycle);
}

// That a tile multiplies, on average.
double blocks_of_tile(const AttentionProblem& problem, const AttentionTiling& tiling) {
  const double sequences = problem.packed() ? std::max(problem.sequences - 2, 1) : 1;
  const double queries = problem.queries / sequences;
  const double keys = problem.keys / (problem.paging.present() ? 1 : sequences);
  const double middle = queries / 2 + (problem.aligns_ends ? keys - queries : 0);
  const double reach = std::min<double>(queries, tiling.queries()) / 2;
  const double seen =
      std::min(keys, middle + reach + problem.right) - std::max(0.0, middle - reach - problem.left);
  const double ends = std::min(problem.left, problem.right) < kLongestAttentionAxis ? 0.5 : 0;
  return std::clamp(std::ceil(seen / tiling.keys) + ends, 1.0, std::ceil(std::max(keys, 1.0) / tiling.keys));
}

}  // namespace

double estimate_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan, const Gpu& gpu) {
  const AttentionTile& tile = kAttentionTiles[plan.tile];
  const AttentionTiling& tiling = plan.tiling;
  const double blocks = blocks_of_tile(problem, tiling);
  const bool one_consumer = int64_t{problem.queries} * tiling.packed_heads <= kMmaRows;
  const double item = (std::ceil(blocks / tiling.splits) * block_cycles(tile, one_consumer) + kItemCycles) /
                      kCyclesPerMicrosecond;
  const int waves = ceil_div(AttentionScheduler(problem, tiling).steps(), plan.sm_limit);
  const double on_chip = waves * (tiling.pairs ? 2 : 1) * item;

  const double bytes_per_microsecond = gpu.bytes_per_second / 1e6;
  const double key_rows = 1.0 * problem.sequences * problem.kv_heads * blocks * tiling.keys;
  const double memory = 2 * key_rows * (problem.depth + problem.value_depth) / bytes_per_microsecond;
  const double partial_bytes =
      2.0 * static_cast<double>(partial_rows(problem, tiling.splits)) * tile.value_depth * sizeof(float);
  return kLaunch + std::max(on_chip, memory) + (problem.ragged() ? kUnevenness * item : 0) +
         (plan.merges ? kMergeLaunch + partial_bytes / bytes_per_microsecond : 0);
}

}  // namespace ridgeline
