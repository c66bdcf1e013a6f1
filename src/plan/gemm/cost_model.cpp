#include "plan/gemm/cost_model.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ridgeline {
namespace {

constexpr double kMultiplyAddsPerCycle = 2048;  // For one SM, on 16-bit operands.
constexpr int kStageDepth16 = kStageDepthBytes / 2;

// Not fitted: the fit's products have only a bias. Relative to the plain epilogue's time.
constexpr double kHeavyEpilogue = 2.5;
constexpr double kResidualEpilogue = 0.5;

// Limits that overlap imperfectly: the largest, and more when others come close to it.
template <class... Times>
double soft_max(Times... times) {
  const auto eighth_power = [](double x) { return (x * x) * (x * x) * (x * x) * (x * x); };
  return std::sqrt(std::sqrt(std::sqrt((eighth_power(times) + ...))));
}

class Model {
 public:
  Model(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu, const CostConstants& constants)
      : shape_(shape),
        config_(config),
        gpu_(gpu),
        fitted_(constants),
        tile_(kTiles[config.tile]),
        grid_(tile_grid(shape, tile_)),
        counts_(count_clusters(grid_, config.cluster)),
        layout_(shared_layout(shape, config)),
        waves_(ceil_div(counts_.steps, config.clusters)),
        busy_blocks_(counts_.steps * config.cluster.size() / waves_) {}

  double total() const {
    const double mainloop = ceil_div(grid_.k_stages, config_.cluster.splits) * stage_time();
    // Between tiles, cooperating consumers stop the tensor cores; ping-pong ones only if the mainloop is
    // shorter.
    const double period = tile_.ping_pong
                              ? soft_max(mainloop + fitted_.turn_gap, (mainloop + epilogue_time()) / 2)
                              : mainloop + epilogue_time();
    return launch_time() + soft_max((waves_ - 1) * period + mainloop, memory_time()) + split_time() +
           epilogue_time();
  }

 private:
  double launch_time() const {
    return fitted_.launch + (config_.cluster.size() > 1 ? fitted_.cluster_launch : 0) -
           (tile_.light() && layout_.total <= kHalfSharedBytes ? fitted_.overlapped_launch_saving : 0);
  }

  double a_bytes() const {
    return static_cast<double>(shape_.m) / (counts_.rows * config_.cluster.rows) * kStageDepthBytes;
  }
  double b_bytes() const { return config_.resident_b ? 0 : tile_.columns * kStageDepthBytes; }

  double stage_time() const {
    // A busy chip runs into its power limit, and moving data takes part of that power.
    const double load = busy_blocks_ / gpu_.sm_count;
    const double tensor = tile_.rows * tile_.columns * kStageDepth16 / kMultiplyAddsPerCycle * fitted_.cycle;
    const double intake = layout_.a_bytes + b_bytes();
    const double reads =
        tile_.rows * (1.0 + static_cast<double>(tile_.columns) / kMmaRows) * kStageDepthBytes;
    const double shared = (reads + intake) / fitted_.shared_rate;
    const double l2 = busy_blocks_ * l2_bytes_per_block() / fitted_.l2_rate;
    const double powered =
        tensor + load * (fitted_.throttling * tensor + fitted_.shared_power * shared) + fitted_.l2_power * l2;
    const double issue = fitted_.stage_issue + (config_.cluster.tiles() > 1 ? fitted_.multicast_issue : 0);
    const bool waits_for_slots = waves_ * grid_.k_stages > config_.stages * config_.cluster.splits;
    const double latency = waits_for_slots ? fitted_.load_latency / (config_.stages - 1) : 0;
    return soft_max(powered, shared, l2, intake / fitted_.sm_intake_rate, issue, latency);
  }

  // Multicast apart, the chip merges requests that nearby SMs make for one line at about one time.
  // Consecutive clusters share the operand that stays fixed along a run of tiles. If runs are a small power
  // of two long, the clusters that land in one group of SMs share the other operand too.
  double l2_bytes_per_block() const {
    const bool runs_along_rows = config_.band_height == 1;
    const int run = runs_along_rows ? counts_.columns : config_.band_height;
    const double in_step = 1 / (1 + fitted_.drift_loss * (1 - 1 / waves_));
    double neighbours =
        config_.cluster.size() == 1 ? fitted_.neighbour_saving : fitted_.cluster_neighbour_saving;
    if (run % 2 == 1) neighbours *= std::max(0.0, 1 - fitted_.odd_run_loss * 3 / run);
    const bool aligned =
        run <= 16 && std::has_single_bit(static_cast<unsigned>(run)) && run * 2 <= config_.clusters;
    const double fixed = 1 / (1 + in_step * neighbours);
    const double moving = 1 / (1 + (aligned ? in_step * fitted_.aligned_saving / std::sqrt(run) : 0));
    return a_bytes() / config_.cluster.columns * (runs_along_rows ? fixed : moving) +
           b_bytes() / config_.cluster.rows * (runs_along_rows ? moving : fixed);
  }

  // How much of a working set is gone from L2 by the time it is read again.
  double evicted(double bytes, double cache_share) const {
    return std::clamp(bytes / (cache_share * static_cast<double>(gpu_.l2_bytes)) - 1, 0.0, 1.0);
  }

  double memory_time() const {
    const double batches = static_cast<double>(shape_.batch_outer) * shape_.batch_inner;
    const double row_bytes = static_cast<double>(shape_.k) * size_of(shape_.dtype);
    const double a = shape_.m * row_bytes;
    const double b = shape_.n * row_bytes * (shape_.gated ? 2 : 1);
    const double result = batches * shape_.m * shape_.n * size_of(shape_.dtype);
    // Each band reads all of B, and each wave within a band reads the band's rows of A.
    const double bands = ceil_div(counts_.rows, config_.band_height);
    const double passes_over_b = std::max(1.0, std::min(bands, waves_ / batches));
    const double passes_over_a = std::max(1.0, waves_ / batches / bands);
    const double reads =
        b * (1 + (passes_over_b - 1) * evicted(b + a / passes_over_b, fitted_.operand_cache_share)) +
        a * (1 + (passes_over_a - 1) * evicted(a / bands + b / passes_over_a, fitted_.operand_cache_share));
    const double writes = fitted_.write_cost * result * evicted(result + a + b, fitted_.result_cache_share);
    const double efficiency = fitted_.memory_efficiency / (1 + fitted_.narrow_box_loss * 16 / tile_.columns);
    return (batches * reads + writes + (shape_.residual ? result : 0)) /
           (gpu_.bytes_per_second / 1e6 * efficiency);
  }

  double epilogue_time() const {
    const double bytes = std::min(shape_.m, tile_.rows) * grid_.tile_columns * 2.0 / config_.cluster.splits;
    const int pieces = tile_.consumer_rows() / kMmaRows * ceil_div(grid_.tile_columns, kPieceColumns);
    const double per_warp = tile_.accumulators() * kWarpgroupSize * 2.0;
    const double work = std::max(bytes, per_warp) / fitted_.epilogue_rate;
    return fitted_.tile_epilogue + fitted_.store_stall * std::max(0, pieces - tile_.store_slots) +
           work *
               (1 + (shape_.heavy_epilogue ? kHeavyEpilogue : 0) + (shape_.residual ? kResidualEpilogue : 0));
  }

  double split_time() const {
    if (config_.cluster.splits == 1) return 0;
    return fitted_.split_latency + (layout_.bias - layout_.partial_sums) / fitted_.split_rate;
  }

  const HopperShape& shape_;
  const HopperConfig& config_;
  const Gpu& gpu_;
  const CostConstants& fitted_;
  const Tile& tile_;
  TileGrid grid_;
  ClusterCounts counts_;
  SharedLayout layout_;
  double waves_;
  double busy_blocks_;  // On average over the waves.
};

}  // namespace

double estimate_microseconds(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants) {
  return Model(shape, config, gpu, constants).total();
}

}  // namespace ridgeline
