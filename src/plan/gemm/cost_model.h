// Predicts how long a Hopper GEMM configuration takes, with its operands cold in device memory.
#pragma once

#include "plan/gemm/hopper_config.h"

namespace ridgeline {

// Fitted to an H100 by tools/tune. Times are in microseconds and rates in bytes a microsecond.
struct CostConstants {
  double launch = 2.0;
  double cluster_launch = 0.12;
  double overlapped_launch_saving = 0.3;
  double cycle = 0.00055;
  double throttling = 0.12;
  double stage_issue = 0.1;
  double multicast_issue = 0.02;
  double load_latency = 0.7;
  double shared_rate = 300000;
  double sm_intake_rate = 125000;
  double l2_rate = 7e6;
  double shared_power = 0.02;
  double l2_power = 0.1;
  double neighbour_saving = 0.4;
  double cluster_neighbour_saving = 0.2;
  double odd_run_loss = 0.3;
  double aligned_saving = 0.3;
  double drift_loss = 0.1;
  double narrow_box_loss = 0.05;
  double memory_efficiency = 0.96;
  double operand_cache_share = 0.35;
  double result_cache_share = 0.5;
  double write_cost = 1.0;
  double tile_epilogue = 0.2;
  double epilogue_rate = 60000;
  double store_stall = 0.12;
  double turn_gap = 0.05;
  double split_latency = 0.2;
  double split_rate = 40000;
};

double estimate_microseconds(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants = {});

}  // namespace ridgeline
