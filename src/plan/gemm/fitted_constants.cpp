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
                                .split_rate = 3.519e+04,
                                .promotion = 1.067,
                                .overlapped_promotion = 1.238,
                                .tile_start = 0.3641,
                                .split_latency = 0.2914};
constexpr CostConstants kSwapped{.launch = 2.002,
                                 .cluster_launch = 0.4083,
                                 .overlapped_launch_saving = 0.4166,
                                 .stage_issue = 0.08323,
                                 .load_latency = 1.192,
                                 .sm_intake_rate = 1.917e+05,
                                 .sm_pair_loss = 0.2288,
                                 .l2_rate = 5.461e+06,
                                 .straddle_loss = 1.083,
                                 .neighbour_saving = 0.4971,
                                 .long_run_saving = 1.304,
                                 .long_run = 8.013,
                                 .hot_line = 0.00262,
                                 .imbalance = 0.04327,
                                 .operand_cache_share = 0.1601,
                                 .narrow_write_loss = 4.915,
                                 .crossing_rate = 2.548e+06,
                                 .crossing_spread = 0.3302,
                                 .serial_share = 0.03375,
                                 .tile_epilogue = 0.07349,
                                 .widen_to_fp8 = 9.825e-06,
                                 .widen_to_half = 1.469e-05,
                                 .widen_fp8 = 2.09e-05,
                                 .promote = 7.331e-06,
                                 .strip_stage = 0.05565,
                                 .few_consumers = 0.8997,
                                 .consumer_start = 0.01688,
                                 .row_group = 0.3399,
                                 .swapped_split = 0.1255};

}  // namespace

const CostConstants& fitted_constants(Family family) {
  if (family == Family::kDense) return kDense;
  return family == Family::kScaled ? kScaled : kSwapped;
}

}  // namespace ridgeline
