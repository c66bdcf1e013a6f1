// Predicts how long a Hopper GEMM configuration takes, with its operands cold in device memory.
#pragma once

#include "plan/gemm/hopper_config.h"

namespace ridgeline {

// Fitted to an H100 by tools/tune. Times are in microseconds and rates in bytes a microsecond.
struct CostConstants {
  double launch = 1.454;
  double cluster_launch = 0.1305;
  double overlapped_launch_saving = 0.5263;
  double ramp = 2.719;
  double cycle = 0.0005911;
  double throttling = 0.001452;
  double l2_power = 0.1075;
  double stage_issue = 0.1371;
  double load_latency = 0.6458;
  double multicast_latency = 0.4769;
  double shared_rate = 2.017e+07;
  double sm_intake_rate = 1.202e+05;
  double straddle_intake = 0.001689;
  double l2_rate = 6.966e+06;
  double straddle_l2 = 0.9256;
  double neighbour_saving = 0.3398;
  double cluster_neighbour_saving = 0.07391;
  double odd_run_loss = 0.009654;
  double aligned_saving = 0.3427;
  double memory_efficiency = 1.132;
  double narrow_box_loss = 2.426e-06;
  double imbalance = 1.051;
  double operand_cache_share = 0.08576;
  double result_cache_share = 0.7825;
  double write_cost = 1.539;
  double tile_epilogue = 0.2749;
  double epilogue_rate = 3.269e+04;
  double narrow_store = 0.09391;
  double store_rate = 2.641e+04;
  double l2_write_rate = 3.928e+07;
  double straddle_store = 0.522;
  double turn_gap = 0.169;
  double split_latency = 0.06533;
  double split_rate = 2.779e+04;
};

double estimate_microseconds(const HopperShape& shape, const HopperConfig& config, const Gpu& gpu,
                             const CostConstants& constants = {});

}  // namespace ridgeline
