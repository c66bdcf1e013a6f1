// Predicts how long a Hopper GEMM configuration takes, with its operands cold in device memory.
#pragma once

#include "backend/cuda/plan/gemm/hopper_config.h"

namespace ridgeline {

// These are fitted together to an H100 by tools/tune, so they are effective values, not properties of the
// hardware. Times are in microseconds, rates in bytes a microsecond, and the rest are factors. cost_model.cpp
// shows what each is for.
struct CostConstants {
  double launch = 1.136;
  double cluster_launch = 0.3236;
  double overlapped_launch_saving = 0.2895;
  double cycle = 0.0004499;
  double l2_power = 0.2553;
  double lone_consumer_gap = 0.01681;
  double stage_issue = 0.09194;
  double load_latency = 0.8196;
  double multicast_latency = 0.2283;
  double sm_intake_rate = 1.798e+05;
  double sm_pair_loss = 0.2317;
  double l2_rate = 1.238e+07;
  double straddle_loss = 2.88;
  double neighbour_saving = 0.9663;
  double long_sequence_saving = 1.09;
  double long_sequence = 12.99;
  double multicast_cost = 0.5147;
  double hot_line = 0.0007219;
  double imbalance = 0.4528;
  double operand_cache_share = 0.3392;
  double result_cache_share = 4.64;
  double write_cost = 0.2488;
  double narrow_write_loss = 4.882;
  double crossing_rate = 3.718e+06;
  double crossing_spread = 0.7528;
  double serial_share = 0.6961;
  double tile_epilogue = 0.5467;
  double epilogue_rate = 5.721e+04;
  double store_box = 0.01826;
  double sm_store_rate = 2.043e+04;
  double straddle_store_loss = 0.3697;
  double ping_pong_gap = 0.2937;
  double split_rate = 3.09e+04;

  // Only scaled tiles use the following constants.
  double promotion = 1.05;
  double overlapped_promotion = 1.15;
  double tile_start = 0.2;
  double split_latency = 0.15;
  double shared_rate = 2.3e5;

  // Only swapped tiles use the following constants.
  double upcast_to_fp8 = 7e-6;
  double upcast_to_half = 1.2e-5;
  double look_up = 1e-5;
  double upcast_fp8 = 1e-5;
  double promote = 5e-6;
  double strip_stage = 0.02;
  double few_consumers = 1;
  double consumer_start = 0.05;
  double row_group = 0.1;
  double swapped_split = 0.05;

  // Mixed tiles use some of both groups above, and the following constants.
  double integer_to_half = 1.9e-5;
  double integer_to_fp8 = 1.2e-5;
};

// CostConstants' defaults are the dense family's. The fits of the other families start from them, and are
// kept near them.
const CostConstants& fitted_constants(const GemmShape& shape);

double estimate_microseconds(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants);

inline double estimate_microseconds(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu) {
  return estimate_microseconds(shape, config, gpu, fitted_constants(shape));
}

}  // namespace ridgeline
