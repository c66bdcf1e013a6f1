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

// The share of a box's rows that cross a cache line, and so take two requests.
double straddling(int alignment) { return 1 - static_cast<double>(alignment) / kLineBytes; }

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
        busy_blocks_(counts_.steps * config.cluster.size() / waves_),
        stages_(ceil_div(grid_.k_stages, config.cluster.splits)) {}

  double total() const {
    const double mainloop = stages_ * stage_time();
    const double arithmetic = epilogue_arithmetic();
    const double store = store_time();
    // Stores drain under the next mainloop, except what neither the slots nor the registers can hold.
    const int rounds = tile_.store_rounds();
    const bool holds = tile_.holds_last_round() && !shape_.heavy_epilogue && !shape_.residual;
    const double epilogue = soft_max(arithmetic, store * (rounds - (holds ? 2 : 1)) / rounds);
    // Between tiles, cooperating consumers stop the tensor cores; ping-pong ones only for a long epilogue.
    const double period =
        soft_max(tile_.ping_pong ? soft_max(mainloop + fitted_.turn_gap, (mainloop + epilogue) / 2)
                                 : mainloop + epilogue,
                 store);
    const double memory = memory_time();
    // Nothing is multiplied until the first stages have come from memory, and the last ones come before their
    // products.
    const double ramp = fitted_.ramp * std::min(memory, mainloop * waves_) / (stages_ * waves_);
    return launch_time() + ramp + soft_max((waves_ - 1) * period + mainloop, memory) + split_time() +
           soft_max(arithmetic, store);
  }

 private:
  double launch_time() const {
    return fitted_.launch + (config_.cluster.size() > 1 ? fitted_.cluster_launch : 0) -
           (tile_.light() && layout_.total <= kHalfSharedBytes ? fitted_.overlapped_launch_saving : 0);
  }

  // What one block fetches for a stage, on average: rows past the edge cost nothing.
  double a_bytes(double straddle_cost) const {
    const double rows = static_cast<double>(shape_.m) / (counts_.rows * config_.cluster.rows);
    return rows * kStageDepthBytes * (1 + straddle_cost * straddling(shape_.a_alignment));
  }
  double b_bytes(double straddle_cost) const {
    const double loaded = config_.resident_b ? std::min(1.0, config_.stages / (stages_ * waves_)) : 1;
    const double rows = (shape_.gated ? 2.0 : 1.0) * shape_.n / (counts_.columns * config_.cluster.columns);
    return loaded * rows * kStageDepthBytes * (1 + straddle_cost * straddling(shape_.b_alignment));
  }

  double stage_time() const {
    const double tensor = tile_.rows * tile_.columns * kStageDepth16 / kMultiplyAddsPerCycle * fitted_.cycle;
    const double reads =
        tile_.rows * (1.0 + static_cast<double>(tile_.columns) / kMmaRows) * kStageDepthBytes;
    const double shared = (reads + a_bytes(0) + b_bytes(0)) / fitted_.shared_rate;
    const double l2 = busy_blocks_ * l2_bytes_per_block() / fitted_.l2_rate;
    // A busy chip runs into its power limit, and moving data takes part of that power.
    const double powered =
        soft_max(tensor, shared) * (1 + fitted_.throttling * busy_blocks_ / gpu_.sm_count) +
        fitted_.l2_power * l2;
    const double intake =
        (a_bytes(fitted_.straddle_intake) + b_bytes(fitted_.straddle_intake)) / fitted_.sm_intake_rate;
    const double round_trip =
        fitted_.load_latency + (config_.cluster.tiles() > 1 ? fitted_.multicast_latency : 0);
    const double refilled = std::max(0.0, 1 - config_.stages / (stages_ * waves_));
    return soft_max(powered, l2, intake, fitted_.stage_issue, refilled * round_trip / (config_.stages - 1));
  }

  // Multicast apart, the chip merges requests that nearby SMs make for one line at about one time.
  // Consecutive clusters share the operand that stays fixed along a run of tiles. If runs are a small power
  // of two long, the clusters that land in one group of SMs share the other operand too.
  double l2_bytes_per_block() const {
    const bool runs_along_rows = config_.band_height == 1;
    const int run = runs_along_rows ? counts_.columns : config_.band_height;
    double neighbours =
        config_.cluster.size() == 1 ? fitted_.neighbour_saving : fitted_.cluster_neighbour_saving;
    if (run % 2 == 1) neighbours *= run == 1 ? 0 : 1 / (1 + fitted_.odd_run_loss);
    const bool aligned =
        run <= 16 && std::has_single_bit(static_cast<unsigned>(run)) && run * 2 <= config_.clusters;
    const double fixed = 1 / (1 + neighbours);
    const double moving = 1 / (1 + (aligned ? fitted_.aligned_saving / std::sqrt(run) : 0));
    return a_bytes(fitted_.straddle_l2) / config_.cluster.columns * (runs_along_rows ? fixed : moving) +
           b_bytes(fitted_.straddle_l2) / config_.cluster.rows * (runs_along_rows ? moving : fixed);
  }

  // How much of a working set is gone from L2 by the time it is used again.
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
    const double b_evicted = evicted(b + a / passes_over_b, fitted_.operand_cache_share);
    const double a_evicted = evicted(a / bands + b / passes_over_a, fitted_.operand_cache_share);
    const double reads =
        b * (1 + (passes_over_b - 1) * b_evicted) + a * (1 + (passes_over_a - 1) * a_evicted);
    const double writes = fitted_.write_cost * result * evicted(result + a + b, fitted_.result_cache_share);
    // Blocks end at different times, and the last ones cannot keep the memory busy.
    const double idle = 1 - busy_blocks_ / (config_.clusters * config_.cluster.size());
    const double loss = 1 + fitted_.narrow_box_loss * 16 / tile_.columns + fitted_.imbalance * idle;
    const double bytes = batches * reads + writes + (shape_.residual ? result : 0);
    return bytes * loss / (gpu_.bytes_per_second / 1e6 * fitted_.memory_efficiency);
  }

  double epilogue_arithmetic() const {
    const int consumers = ceil_div(std::min(shape_.m, tile_.rows), tile_.consumer_rows());
    const double bytes =
        tile_.accumulators() * kWarpgroupSize * 2.0 * ceil_div(consumers, config_.cluster.splits);
    const int boxes = tile_.consumer_rows() / kMmaRows * grid_.tile_columns / tile_.store_box_columns();
    const double work =
        1 + (shape_.heavy_epilogue ? kHeavyEpilogue : 0) + (shape_.residual ? kResidualEpilogue : 0);
    return fitted_.tile_epilogue + fitted_.narrow_store * boxes + work * bytes / fitted_.epilogue_rate;
  }

  double store_time() const {
    const double bytes = std::min(shape_.m, tile_.rows) * grid_.tile_columns * size_of(shape_.dtype) *
                         (1 + fitted_.straddle_store * straddling(shape_.out_alignment)) /
                         config_.cluster.splits;
    return soft_max(bytes / fitted_.store_rate, bytes * busy_blocks_ / fitted_.l2_write_rate);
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
  double stages_;       // Of one block, for one tile.
};

}  // namespace

double estimate_microseconds(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants) {
  return Model(shape, config, gpu, constants).total();
}

}  // namespace ridgeline
