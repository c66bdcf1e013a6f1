#include "backend/cuda/plan/gemm/cost_model.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/plan/gemm/tiles.h"

namespace ridgeline {
namespace {

constexpr double kMultiplyAddsPerCycle =
    // This rate is for one SM and 16-bit operands. TF32 has half the rate, but also half the K in a stage.
    2048;
constexpr int kStageK16 = kStageKBytes / 2;

// What other epilogues add, in units of the plain epilogue's arithmetic. These come from timelines, since the
// fitted GEMMs have only a bias.
constexpr double kHeavyEpilogue = 3.0;
constexpr double kResidualEpilogue = 2.5;

// The factor on tensor-core time when each column, and not each group of columns, has a scale. It is an
// estimate.
constexpr double kColumnPromotion = 1.5;

// The same factor for a consumer whose partners have no rows in the tile, and so cannot use the tensor cores
// while it promotes.
constexpr double kLonePromotion = 2.0;

// Microseconds that a warp takes to gather a stage's rows. This comes from timelines, since the fitted GEMMs
// never gather.
constexpr double kGatherIssue = 0.25;

// With a few rows a group every tile is bound by memory, but a tile with idle consumers takes longer to begin
// and to end.
constexpr double kIdleConsumer = 1.03;

// Microseconds that a small grouped tile loses if it multicasts, since it then cannot start its loads on a
// guess of its first item. Large tiles gain too little from the guess for it to matter.
constexpr double kUnguessedStart = 1.0;
constexpr int kSmallTileArea = 64 * 128;

// Timings of 24 convolutions, which the fit leaves out, show that im2col loads gain less from multicast than
// plain loads do, and more from split-K.
constexpr double kMulticastWindows = 1.15;
constexpr double kSplitWindows = 0.95;

double factor_for_windows(const GemmShape& shape, ClusterShape cluster) {
  if (shape.a_repeats == 1) return 1;
  if (cluster.splits > 1) return kSplitWindows;
  return cluster.tiles() > 1 ? kMulticastWindows : 1;
}

// Combines times that overlap imperfectly: the result is the largest, and more when others come close to it.
template <class... Times>
double soft_max(Times... times) {
  const auto eighth_power = [](double x) { return (x * x) * (x * x) * (x * x) * (x * x); };
  return std::sqrt(std::sqrt(std::sqrt((eighth_power(times) + ...))));
}

// The share of a box's rows that cross a cache line, and so take two requests.
double straddling(int alignment) { return 1 - static_cast<double>(alignment) / kLineBytes; }

class Model {
 public:
  Model(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu, const CostConstants& constants)
      : shape_(shape),
        config_(config),
        gpu_(gpu),
        fitted_(constants),
        tile_(kTiles[config.tile]),
        grid_(tile_grid(shape, tile_)),
        counts_(count_clusters(grid_, config.cluster)),
        layout_(shared_layout(shape, config)),
        blocks_(config.clusters * config.cluster.size()),
        waves_(ceil_div(counts_.steps, config.clusters)),
        busy_blocks_(static_cast<double>(counts_.steps) * config.cluster.size() / waves_),
        stages_(ceil_div(grid_.k_stages, config.cluster.splits)) {}

  double total() const {
    const double mainloop = stages_ * stage_time();
    const double on_chip = (waves_ - 1) * tile_period(mainloop) + mainloop;
    const double memory = memory_time();
    const double streaming =
        soft_max(on_chip, memory) + fitted_.serial_share * on_chip * memory / (on_chip + memory);
    if (tile_.swapped()) return launch_time() + streaming + swapped_epilogue();
    const double reduction = (layout_.bias - layout_.partial_sums) / fitted_.split_rate;
    return launch_time() + streaming + reduction +
           (tile_.scaled() && config_.cluster.splits > 1 ? fitted_.split_latency : 0) +
           soft_max(epilogue_arithmetic(), store_time());
  }

 private:
  double launch_time() const {
    const bool misses_guess = tile_.grouped() && !tile_.swapped() && config_.cluster.tiles() > 1 &&
                              shape_.rows == RowSource::kInOrder &&
                              tile_.rows * tile_.columns <= kSmallTileArea;
    const bool overlaps = tile_.light() && layout_.total <= kHalfSharedBytes;
    return fitted_.launch + (config_.cluster.size() > 1 ? fitted_.cluster_launch : 0) -
           (overlaps ? fitted_.overlapped_launch_saving : 0) + (misses_guess ? kUnguessedStart : 0);
  }

  // The time from one tile's start to the next one's. Stores drain under the next mainloop, except what
  // neither the store slots nor the registers can hold. Ping-pong consumers hide the rest too, unless it is
  // longer than a mainloop.
  double tile_period(double mainloop) const {
    if (tile_.swapped()) return mainloop + swapped_epilogue();
    const double store = store_time();
    const bool holds = tile_.holds_last_round() && !shape_.heavy_epilogue && !shape_.residual;
    const double waited_for = store * (tile_.store_rounds() - (holds ? 2 : 1)) / tile_.store_rounds();
    const double whole =
        mainloop + soft_max(epilogue_arithmetic(), waited_for) + (tile_.scaled() ? fitted_.tile_start : 0);
    return soft_max(tile_.ping_pong ? soft_max(mainloop + fitted_.ping_pong_gap, whole / 2) : whole, store);
  }

  // The bytes that one block receives for a stage, on average.
  double a_bytes() const {
    return 1.0 * shape_.a_atoms(tile_) * kStageKBytes * shape_.m / (counts_.rows * config_.cluster.rows);
  }
  double b_bytes() const {
    const double loaded = config_.resident_b ? std::min(1.0, config_.stages / (stages_ * waves_)) : 1;
    return loaded * b_row_bytes(tile_, shape_.dtype, shape_.weight_form) * shape_.n * (shape_.gated ? 2 : 1) /
           (counts_.columns * config_.cluster.columns);
  }

  double promotion() const {
    if (!shape_.scaled()) return 1;
    if (shape_.b_rows_per_scale < tile_.scale_group()) return kColumnPromotion;
    if (tile_.overlaps_promotion()) return fitted_.overlapped_promotion;
    return multiplied_rows() == kMmaRows ? kLonePromotion : fitted_.promotion;
  }

  // A swapped tile is bound by its consumers' instructions, and more consumers hide more latency.
  double upcasting_time() const {
    const WeightForm form = shape_.weight_form;
    const bool to_fp8 = is_float8(shape_.dtype);
    const double upcast = to_fp8                                      ? fitted_.upcast_to_fp8
                          : has_pair_table(tile_, shape_.dtype, form) ? fitted_.look_up
                          : is_fp4(form)                              ? fitted_.upcast_to_half
                                                                      : fitted_.upcast_fp8;
    const double each = upcast + fitted_.promote * tile_.rows / scale_block_k(form);
    return (each * stage_k(shape_.dtype, form) + fitted_.strip_stage / kMmaRows) * tile_.columns *
           (1 + fitted_.few_consumers / tile_.consumers);
  }

  // A mixed tile dequantises one block while it multiplies another, but the two share the issue slots.
  double dequantizing_time(double tensor) const {
    const WeightForm form = shape_.weight_form;
    if (shape_.fitted()) return tensor;
    const bool to_fp8 = is_float8(shape_.dtype);
    const double fp4 = to_fp8 ? fitted_.upcast_to_fp8 : fitted_.upcast_to_half;
    const double integer = to_fp8 ? fitted_.integer_to_fp8 : fitted_.integer_to_half;
    const double upcast = (is_fp4(form) ? fp4 : integer) * stage_k(tile_, shape_.dtype, form) *
                          tile_.columns * (1 + fitted_.few_consumers / tile_.consumers);
    return std::hypot(tensor * shape_.a_atoms(tile_) * (to_fp8 ? fitted_.promotion : 1), upcast);
  }

  double swapped_epilogue() const {
    if (tile_.tall()) {
      const int splits = config_.cluster.splits;
      const double bytes = 2.0 * std::min(shape_.m, grid_.tile_rows) * tile_.columns;
      return fitted_.tile_epilogue + bytes / fitted_.epilogue_rate +
             (splits > 1 ? fitted_.split_latency + 2 * bytes * (splits - 1) / splits / fitted_.split_rate
                         : 0);
    }
    const int groups = ceil_div(std::min(shape_.m, tile_.rows), 8 * tile_.ways());
    return fitted_.tile_epilogue + fitted_.consumer_start * tile_.consumers + fitted_.row_group * groups +
           fitted_.swapped_split * (config_.cluster.splits - 1) * std::sqrt(tile_.rows / 8.0);
  }

  // In a grouped tile, a consumer that has no rows does not multiply.
  int multiplied_rows() const {
    if (!tile_.grouped() || tile_.mixed()) return grid_.tile_rows;
    return std::min(tile_.rows, round_up(ceil_div(shape_.m, counts_.rows), kMmaRows));
  }

  // Each wgmma reads both of its operands from shared memory, and TMA writes them there.
  double shared_time() const {
    const int mmas = multiplied_rows() / kMmaRows * (tile_.columns / tile_.pass_columns());
    const double read = 1.0 * mmas * (kMmaRows + tile_.pass_columns()) * kStageKBytes;
    return (read + a_bytes() + b_bytes()) / fitted_.shared_rate;
  }

  double stage_time() const {
    const double l2 = l2_time();
    // The chip runs at its power limit, and moving data takes part of that power.
    const double tensor =
        multiplied_rows() * tile_.columns * kStageK16 / kMultiplyAddsPerCycle * fitted_.cycle * promotion() +
        fitted_.l2_power * l2;
    // With one consumer at work, nothing fills the gap between its stages.
    const double gap = tile_.consumers_per_tile() == 1 ? fitted_.lone_consumer_gap : 0;
    // SMs come in pairs with one port.
    const double intake = (a_bytes() + b_bytes()) / fitted_.sm_intake_rate *
                          (2 * blocks_ > gpu_.sm_count ? 1 + fitted_.sm_pair_loss : 1);
    const double round_trip =
        fitted_.load_latency + (config_.cluster.tiles() > 1 ? fitted_.multicast_latency : 0);
    const double refilled = std::max(0.0, 1 - config_.stages / (stages_ * waves_));
    const double latency = refilled * round_trip / (config_.stages - 1);
    // Every cluster in a row of tiles wants the same lines of A at once.
    const double hot_lines = fitted_.hot_line * std::min(counts_.columns, config_.clusters);
    const double issue =
        shape_.rows == RowSource::kGathered && tile_.scaled() ? kGatherIssue : fitted_.stage_issue;
    const double multiplying = tile_.mixed()     ? dequantizing_time(tensor)
                               : tile_.swapped() ? upcasting_time()
                                                 : tensor + gap;
    return soft_max(multiplying, l2, intake, latency, hot_lines, issue, tile_.scaled() ? shared_time() : 0.0);
  }

  int band_height() const { return std::min(config_.band_height, counts_.rows); }

  // The chip merges requests that nearby SMs make for one line at about one time, unless they are multicast.
  // That saves traffic for the operand that a sequence of consecutive tiles shares. Single blocks land on
  // neighbouring SMs, but clusters are spread over the chip, so only a long sequence brings two of them
  // together.
  double l2_time() const {
    const bool goes_along_rows = band_height() == 1;
    const int sequence = goes_along_rows ? counts_.columns : band_height();
    const double fixed_saving = config_.cluster.size() == 1 ? (sequence > 1 ? fitted_.neighbour_saving : 0)
                                                            : fitted_.long_sequence_saving * (sequence - 1) /
                                                                  (sequence + fitted_.long_sequence);
    const auto requested = [&](double bytes, int alignment, int sharers, bool fixed) {
      const double share =
          sharers > 1 ? fitted_.multicast_cost / sharers : 1 / (1 + (fixed ? fixed_saving : 0));
      return bytes * share * (1 + fitted_.straddle_loss * straddling(alignment));
    };
    const double bytes = requested(a_bytes(), shape_.a_alignment, config_.cluster.columns, goes_along_rows) +
                         requested(b_bytes(), shape_.b_alignment, config_.cluster.rows, !goes_along_rows);
    return busy_blocks_ * bytes / fitted_.l2_rate;
  }

  // How much of a working set is gone from L2 by the time it is used again.
  double evicted(double bytes, double cache_share) const {
    return std::clamp(bytes / (cache_share * static_cast<double>(gpu_.l2_bytes)) - 1, 0.0, 1.0);
  }

  double memory_time() const {
    const double batches = static_cast<double>(shape_.batch_outer) * shape_.batch_inner;
    const double a = static_cast<double>(shape_.m) * shape_.k * size_of(shape_.dtype) / shape_.a_repeats;
    const double b = shape_.b_bytes() * (shape_.gated ? 2 : 1);
    const double result = batches * shape_.m * shape_.n * size_of(shape_.store_type);
    // Each band reads all of B, and each wave within a band reads the band's rows of A.
    const double bands = ceil_div(counts_.rows, config_.band_height);
    const double passes_over_b = std::max(1.0, std::min(bands, waves_ / batches));
    const double passes_over_a = std::max(1.0, waves_ / batches / bands);
    const double b_evicted = evicted(b + a / passes_over_b, fitted_.operand_cache_share);
    const double a_evicted = evicted(a / bands + b / passes_over_a, fitted_.operand_cache_share);
    const double reads =
        batches * (b * (1 + (passes_over_b - 1) * b_evicted) + a * (1 + (passes_over_a - 1) * a_evicted));
    const double writes = result * evicted(result + a + b, fitted_.result_cache_share) * fitted_.write_cost *
                          (1 + fitted_.narrow_write_loss * kLineBytes / tile_.columns);
    // In a last wave that is not full, too few blocks are left to keep the memory busy.
    const double tail = 1 + fitted_.imbalance * (1 - busy_blocks_ / blocks_);
    const double memory =
        (reads + writes + (shape_.residual ? result : 0)) * tail / (gpu_.bytes_per_second / 1e6);
    // L2 has two halves, and an operand that several clusters read ends up in both.
    const auto copies = [&](int readers) { return 2 - 1 / (1 + fitted_.crossing_spread * (readers - 1)); };
    return soft_max(
        memory, batches * (a * copies(counts_.columns) + b * copies(counts_.rows)) / fitted_.crossing_rate);
  }

  double epilogue_arithmetic() const {
    const int consumers = ceil_div(std::min(shape_.m, tile_.rows), tile_.consumer_rows());
    const double bytes =
        2.0 * tile_.consumer_rows() * grid_.tile_columns * ceil_div(consumers, config_.cluster.splits);
    const int boxes = tile_.consumer_rows() / kMmaRows * grid_.tile_columns / tile_.store_box_columns();
    const double extra =
        (shape_.heavy_epilogue ? kHeavyEpilogue : 0) + (shape_.residual ? kResidualEpilogue : 0);
    // A lone warp on a scheduler has no other to hide its latencies, so two consumers take little longer than
    // one.
    const double extra_bytes = extra * bytes * (consumers == 1 ? 1.5 : 1);
    return fitted_.tile_epilogue + fitted_.store_box * boxes + (bytes + extra_bytes) / fitted_.epilogue_rate;
  }

  double store_time() const {
    const double bytes = 1.0 * std::min(shape_.m, tile_.rows) * grid_.tile_columns *
                         size_of(shape_.store_type) / config_.cluster.splits *
                         (1 + fitted_.straddle_store_loss * straddling(shape_.out_alignment));
    return bytes / fitted_.sm_store_rate;
  }

  const GemmShape& shape_;
  const HopperConfig& config_;
  const Gpu& gpu_;
  const CostConstants& fitted_;
  const Tile& tile_;
  TileGrid grid_;
  ClusterCounts counts_;
  SharedLayout layout_;
  int blocks_;
  double waves_;
  double busy_blocks_;  // On average over the waves.
  double stages_;       // The stages that one block multiplies for one tile.
};

// Without promotion, a stage of FP8 has the bytes and the cycles of a stage of 16-bit values.
double as_dense_microseconds(GemmShape shape, HopperConfig config, const Gpu& gpu) {
  const Tile& own = kTiles[config.tile];
  const auto is_alike = [&](const Tile& tile) {
    return tile.family == Family::kDense && !tile.grouped() && tile.rows == own.rows &&
           tile.columns == own.columns && tile.ping_pong == own.ping_pong;
  };
  config.tile = static_cast<int>(std::ranges::find_if(kTiles, is_alike) - kTiles.begin());
  shape.family = Family::kDense;
  shape.dtype = Dtype::kBfloat16;
  shape.k = ceil_div(shape.k, 2);
  return Model(shape, config, gpu, fitted_constants(shape)).total();
}

}  // namespace

double estimate_microseconds(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants) {
  if (kTiles[config.tile].fast_accum) return as_dense_microseconds(shape, config, gpu);
  const bool idles =
      shape.grouped() && shape.scaled() && shape.m <= kWarpRows && kTiles[config.tile].rows > kMmaRows;
  return Model(shape, config, gpu, constants).total() * (idles ? kIdleConsumer : 1) *
         factor_for_windows(shape, config.cluster);
}

}  // namespace ridgeline
