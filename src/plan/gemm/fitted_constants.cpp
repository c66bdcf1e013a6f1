// What tools/tune found for the families other than the dense one.
#include "plan/gemm/cost_model.h"

namespace ridgeline {
namespace {

constexpr CostConstants kDense;
constexpr CostConstants kScaled{.launch = 1.332,
                                .cluster_launch = 0.4207,
                                .overlapped_launch_saving = 0.234,
                                .cycle = 0.0005148,
                                .l2_power = 0.5988,
                                .lone_consumer_gap = 0.002153,
                                .stage_issue = 0.09109,
                                .load_latency = 0.8874,
                                .multicast_latency = 0.1429,
                                .sm_intake_rate = 1.628e+05,
                                .sm_pair_loss = 0.2573,
                                .l2_rate = 1.729e+07,
                                .straddle_loss = 2.811,
                                .neighbour_saving = 0.8848,
                                .long_run_saving = 0.8875,
                                .long_run = 24.81,
                                .multicast_cost = 0.7059,
                                .hot_line = 0.0005065,
                                .imbalance = 0.3208,
                                .operand_cache_share = 0.231,
                                .result_cache_share = 4.841,
                                .narrow_write_loss = 7.919,
                                .crossing_rate = 5.472e+06,
                                .crossing_spread = 3.229,
                                .serial_share = 0.6507,
                                .tile_epilogue = 0.1646,
                                .epilogue_rate = 2.203e+05,
                                .store_box = 0.1613,
                                .sm_store_rate = 1.743e+04,
                                .straddle_store_loss = 0.3659,
                                .turn_gap = 0.2913,
                                .split_rate = 3.519e+04,
                                .promotion = 1.067,
                                .overlapped_promotion = 1.238,
                                .tile_start = 0.3641,
                                .split_latency = 0.2914,
                                .widen_to_half = 1.188e-05,
                                .widen_fp8 = 1.005e-05};
constexpr CostConstants kSwapped{};

}  // namespace

const CostConstants& fitted_constants(Family family) {
  if (family == Family::kDense) return kDense;
  return family == Family::kScaled ? kScaled : kSwapped;
}

}  // namespace ridgeline
