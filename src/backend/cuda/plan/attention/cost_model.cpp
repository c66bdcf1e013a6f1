// Attention's cost model, which adds up waves of tiles, each bound by compute or by memory.
#include "backend/cuda/plan/attention/cost_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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
constexpr double kCutBlock = 0.35;  // What masking adds to a block, in blocks.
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

// So are those of wide tiles, and of the tiles for FP8 caches, whose warps each wait for one block at a time.
constexpr double kWideKey = 0.028;
constexpr double kWideItem = 3;
constexpr double kFp8CacheBlock = 0.8;
constexpr double kFp8CacheItem = 4;

// How much longer than its share of the work the slowest worker takes, in pairs, when the tail is dealt
// singly.
constexpr double kTailImbalance = 0.1;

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
  const double most = std::ceil(std::max(keys, 1.0) / tiling.keys);
  if (std::min(problem.left, problem.right) >= kLongestAttentionAxis) return most;
  // A window's edge cuts more blocks, and wastes half of one, unless tiles end where blocks do.
  const double misaligned = 1 - 1.0 * std::gcd(tiling.queries(), tiling.keys) / tiling.keys;
  const double cut_blocks = 2 * reach / tiling.keys + misaligned;
  return std::clamp(seen / tiling.keys + misaligned / 2, 1.0, most) + kCutBlock * cut_blocks;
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

double step_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan, int splits,
                         double blocks, int blocks_on_sm) {
  const AttentionTile& tile = plan.compiled();
  const AttentionTiling& tiling = plan.tiling;
  if (plan.path == AttentionPath::kPortable)
    return portable_step_microseconds(problem, plan, blocks, blocks_on_sm);
  const int items = tiling.pairs ? 2 : 1;
  if (plan.path == AttentionPath::kFp8Cache)
    return items * (std::ceil(blocks / splits / fp8_cache_ways(tile)) * kFp8CacheBlock + kFp8CacheItem);
  if (tile.wide()) return items * (std::ceil(blocks / splits) * tile.keys * kWideKey + kWideItem);
  const int consumers = blocks_on_sm * ceil_div(most_rows(problem, tiling), kMmaRows);
  const double columns = tile.key_columns() + tile.head_dim_v;
  double block = kBlock + tile.keys * (columns * kColumn +
                                       consumers * (kKeyForEachConsumer + columns * kColumnForEachConsumer));
  if (blocks_on_sm > 1) block *= kSharingSlowdown;
  if (problem.paging.present()) block = std::max(block, 2 * columns * tile.keys / kPagedBytesPerMicrosecond);
  // Unsplit tiles under a window differ in length, so their mean is not rounded.
  return items * ((splits > 1 ? std::ceil(blocks / splits) : blocks) * block + kItem +
                  consumers * tile.head_dim_v * kResultColumnForEachConsumer);
}

}  // namespace

double estimate_microseconds(const AttentionProblem& problem, const GpuAttentionPlan& plan, const Gpu& gpu) {
  const AttentionTile& tile = plan.compiled();
  const AttentionTiling& tiling = plan.tiling;
  AttentionTiling without_tail = tiling;
  without_tail.wave = 0;
  const int steps = AttentionScheduler(problem, without_tail).steps();
  if (steps == 0) return kLaunch;
  double blocks = blocks_of_tile(problem, tiling);
  const double key_rows = 1.0 * problem.sequences * problem.kv_heads * blocks * tiling.keys;
  // A wide tile's paged V is taken to be a view of its K.
  const int value_columns = tile.wide() && problem.paging.present() ? 0 : problem.head_dim_v;
  const int key_bytes =
      problem.head_dim * size_of(problem.k.dtype) + value_columns * size_of(problem.v.dtype);
  const double memory = 1e6 * key_rows * key_bytes / gpu.bytes_per_second /
                        (tile.blocks_per_sm > 1 ? kMemoryShare : kLoneBlockMemoryShare);
  // One wave lasts as long as its longest tile, which under a causal mask is twice the average.
  if (steps <= plan.blocks && !tiling.pairs && has_growing_tiles(problem) && !problem.aligns_ends)
    blocks = ceil_div(problem.keys, tiling.keys);
  const auto step = [&](int at_once, int splits) {
    return step_microseconds(problem, plan, splits, blocks, ceil_div(at_once, plan.sm_limit));
  };
  const int split_steps = steps - tiling.whole_tiles;
  const int tiles = tiling.whole_tiles + split_steps / tiling.splits;
  const auto wave = [&](int at_once, int splits) {
    return at_once == 0 ? 0 : overlapped(step(at_once, splits), memory * at_once / tiles / splits);
  };

  const int whole_waves = tiling.whole_tiles / plan.blocks;
  const int full_waves = split_steps / plan.blocks;
  double total = kLaunch + whole_waves * wave(plan.blocks, 1) +
                 full_waves * wave(plan.blocks, tiling.splits) +
                 wave(split_steps % plan.blocks, tiling.splits);
  if (tiling.pairs && tiling.splits == 1 && tiling.wave > 0)
    total = std::min(
        total, kLaunch + std::max(1.0, 1.0 * steps / plan.blocks + kTailImbalance) * wave(plan.blocks, 1));
  if (problem.ragged()) total += kUnevenness * step(1, tiling.splits);
  if (plan.merge == Merge::kByKernel)
    total += kMergeLaunch + tiling.splits * kMergedSplit +
             static_cast<double>(part_count(problem, tiling) * tile.part_bytes()) * kMergedByte;
  return total;
}

}  // namespace ridgeline
