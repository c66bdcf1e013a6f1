// Predicts how long a Hopper GEMM configuration takes, with its operands cold in device memory.
#pragma once

#include "plan/gemm/hopper_config.h"

namespace ridgeline {

// Fitted to an H100 by tools/tune. Times are in microseconds and rates in bytes a microsecond.
struct CostConstants {
  double launch = 1.9;
  double cluster_launch = 0.08;
  double overlapped_launch_saving = 0.3;
  double ramp = 1.0;
  double cycle = 0.00055;
  double throttling = 0.1;
  double l2_power = 0.1;
  double stage_issue = 0.1;
  double load_latency = 0.7;
  double multicast_latency = 0.1;
  double shared_rate = 270000;
  double sm_intake_rate = 120000;
  double straddle_intake = 0.3;
  double l2_rate = 6500000;
  double straddle_l2 = 0.6;
  double neighbour_saving = 0.3;
  double cluster_neighbour_saving = 0.2;
  double odd_run_loss = 0.3;
  double aligned_saving = 0.3;
  double memory_efficiency = 0.97;
  double narrow_box_loss = 0.03;
  double imbalance = 0.05;
  double operand_cache_share = 0.35;
  double result_cache_share = 0.5;
  double write_cost = 1.0;
  double tile_epilogue = 0.2;
  double epilogue_rate = 90000;
  double narrow_store = 0.02;
  double store_rate = 50000;
  double l2_write_rate = 5000000;
  double straddle_store = 0.5;
  double turn_gap = 0.05;
  double split_latency = 0.2;
  double split_rate = 40000;
};

double estimate_microseconds(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants = {});

}  // namespace ridgeline
