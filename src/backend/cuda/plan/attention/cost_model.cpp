// Attention's cost model, which adds up waves of tiles, each bound by compute or by memory.
#include "backend/cuda/plan/attention/cost_model.h"

#include <algorithm>
#include <cmath>

namespace ridgeline {
namespace {

// These times are in microseconds, fitted to an H100's. A column is one element of a key or of its value.
constexpr double kLaunch = 3.3;
constexpr double kBlock = 0.25;
constexpr double kColumn = 1.47e-5;
constexpr double kKeyForEachConsumer = 2.38e-3;
constexpr double kColumnForEachConsumer = 1.7e-6;
constexpr double kItem = 0.65;
constexpr double kResultColumnForEachConsumer = 4.2e-3;
constexpr double kMergeLaunch = 1.75;
constexpr double kMergedByte = 0.8e-6;
// The constants below are set by hand, from the same timings.
constexpr double kMergedSplit = 0.02;
constexpr double kPagedBytesPerMicrosecond = 40e3;  // The rate of one block's loaders.
constexpr double kSharingSlowdown = 1.03;           // Two blocks on an SM each load keys of their own.
constexpr double kMemoryShare = 0.91;
// A block that is alone on its SM pauses its loads between work items.
constexpr double kLoneBlockMemoryShare = 0.87;
// Sequence lengths in device memory may be uneven, and the longest item then decides. This share of an item's
// time is added for that.
constexpr double kUnevenness = 0.03;

// The portable tiles' constants are also set by hand.
constexpr double kPortableBlockLatency = 1.1;
constexpr double kPortableItem = 2;
constexpr double kPortableScore = 2.2e-5;
constexpr double kPortableScoreColumn[] = {0.8e-6, 0.65e-6};  // With one band, and with two.

// Combines two times that overlap, though not perfectly where they are alike.
double overlapped(double first, double second) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::pow(sixth_power(first) + sixth_power(second), 1.0 / 6);
}

// Returns the average number of KV blocks that a tile multiplies.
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

double portable_step_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan,
                                  double blocks, int blocks_on_sm) {
  const AttentionTile& tile = plan.compiled();
  const int rows = tile.consumers > 1 ? tile.rows() : round_up(most_rows(problem, plan.tiling), kWarpRows);
  const double score =
      kPortableScore + (tile.head_dim + tile.head_dim_v) * kPortableScoreColumn[tile.consumers - 1];
  const double block = overlapped(kPortableBlockLatency, blocks_on_sm * rows * tile.keys * score);
  return (plan.tiling.pairs ? 2 : 1) * (std::ceil(blocks / plan.tiling.splits) * block + kPortableItem);
}

double step_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan, double blocks,
                         int blocks_on_sm) {
  const AttentionTile& tile = plan.compiled();
  const AttentionTiling& tiling = plan.tiling;
  const int consumers = blocks_on_sm * ceil_div(most_rows(problem, tiling), kMmaRows);
  const double columns = tile.head_dim + tile.head_dim_v;
  double block = kBlock + tile.keys * (columns * kColumn +
                                       consumers * (kKeyForEachConsumer + columns * kColumnForEachConsumer));
  if (blocks_on_sm > 1) block *= kSharingSlowdown;
  if (problem.paging.present()) block = std::max(block, 2 * columns * tile.keys / kPagedBytesPerMicrosecond);
  return (tiling.pairs ? 2 : 1) * (std::ceil(blocks / tiling.splits) * block + kItem +
                                   consumers * tile.head_dim_v * kResultColumnForEachConsumer);
}

}  // namespace

double estimate_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan, const Gpu& gpu) {
  const AttentionTile& tile = plan.compiled();
  const AttentionTiling& tiling = plan.tiling;
  const int steps = AttentionScheduler(problem, tiling).steps();
  if (steps == 0) return kLaunch;
  double blocks = blocks_of_tile(problem, tiling);
  const double key_rows = 1.0 * problem.sequences * problem.kv_heads * blocks * tiling.keys;
  const double memory = 2e6 * key_rows * (problem.head_dim + problem.head_dim_v) / gpu.bytes_per_second /
                        (tile.blocks_per_sm > 1 ? kMemoryShare : kLoneBlockMemoryShare);
  // One wave lasts as long as its longest tile, which under a causal mask is twice the average.
  if (steps <= plan.blocks && !tiling.pairs && has_growing_tiles(problem) && !problem.aligns_ends)
    blocks = ceil_div(problem.keys, tiling.keys);
  const auto step = [&](int at_once) {
    return (plan.portable ? portable_step_microseconds : step_microseconds)(problem, plan, blocks,
                                                                            ceil_div(at_once, plan.sm_limit));
  };
  const auto wave = [&](int at_once) {
    return at_once == 0 ? 0 : overlapped(step(at_once), memory * at_once / steps);
  };

  const int full_waves = steps / plan.blocks;
  double total = kLaunch + full_waves * wave(plan.blocks) + wave(steps % plan.blocks);
  if (problem.ragged()) total += kUnevenness * step(1);
  if (plan.merge == Merge::kByKernel)
    total += kMergeLaunch + tiling.splits * kMergedSplit +
             static_cast<double>(part_count(problem, tiling.splits) * tile.part_bytes()) * kMergedByte;
  return total;
}

}  // namespace ridgeline
