// Turns a Work into a problem, asks the CUDA planner for its time, and corrects that to measured times.
#include "sim/own_kernels.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cuda/plan/attention/gpu_plan.h"
#include "backend/cuda/plan/conv/as_gemm.h"
#include "backend/cuda/plan/conv/gpu_plan.h"
#include "backend/cuda/plan/mlp/gpu_plan.h"

namespace ridgeline::sim {
namespace {

// The bandwidth that an H100's memory reaches, out of its nominal 3.352 TB/s.
constexpr double kH100BytesPerUs = 3.19e6;
constexpr int kScaleBlock = 128;

// A straight line fitted to measured times, for kernels that have no cost model.
struct Line {
  double launch;
  double over_memory_time;

  double at(const Work& work, const Profile& device) const {
    return launch + over_memory_time * work.bytes() / device.bytes_per_us;
  }
};
constexpr Line kRowNorm{1.9, 0.8};
constexpr Line kGroupNorm{3.6, 1.67};

// The fitted time of a kernel whose threads loop over a filter's positions. An item's times are on one SM.
struct FilterLoop {
  Line line;
  double per_position;  // A latency, which even a single wave pays.
  double per_item;
  double per_item_position;

  double at(const Work& work, const Profile& device, double items, double filter_area) const {
    return line.at(work, device) + per_position * filter_area +
           items * (per_item + per_item_position * filter_area) / device.processors;
  }
};
constexpr FilterLoop kDepthwise{{2.1, 0.72}, 0.1, 0, 13e-6};
constexpr double kStridedDepthwise = 1.45;
constexpr double kDepthwiseTranscendental = 95e-6;
constexpr FilterLoop kFewChannels{{3.1, 0.67}, 0.032, 2410e-6, 169e-6};
constexpr int64_t kFewChannelsFilters = 64;  // The filters in one work item.

// The time for one SM to copy a unit of 16 bytes. Channels that do not fill such units are gathered one by
// one.
constexpr double kUnfoldedUnit = 1.4e-3;
constexpr double kGatheredUnit = 6.6e-3;
constexpr int64_t kUnitValues = 8;
constexpr int64_t kLineValues = 64;
constexpr double kWeightCopy = 2.7;  // The launch of the weight's copy, for which the GEMM must wait.

// The cost models rank a problem's kernels, and leave out what is the same for all. `factors` are the median
// ratios of an H100's measured time to the predicted time, at the predictions in `microseconds`.
struct Correction {
  std::array<double, 7> microseconds;
  std::array<double, 7> factors;

  double of(double predicted) const {
    const auto above = std::lower_bound(microseconds.begin() + 1, microseconds.end() - 1, predicted);
    const auto index = static_cast<size_t>(above - microseconds.begin());
    const double way = std::log(predicted / above[-1]) / std::log(*above / above[-1]);
    return predicted * std::lerp(factors[index - 1], factors[index], std::clamp(way, 0.0, 1.0));
  }
};
constexpr Correction kGemm{{2.7, 4, 7, 14, 35, 100, 400}, {1.12, 1.05, 0.99, 0.94, 0.96, 1.02, 1.04}};
constexpr Correction kAttention{{4.4, 5.5, 8, 15, 35, 100, 400}, {0.76, 0.93, 1.01, 1.03, 1.04, 0.98, 0.95}};
constexpr double kConvLaunch = 0.27;
constexpr double kConvSlowdown = 1.056;
constexpr double kMaskSlowdown = 2.3;
// The time that epilogues add inside networks. A K beyond kHidingK hides more and more of an activation.
constexpr double kResidual = 2;
constexpr double kTranscendentalResult = 0.35e-6;
constexpr double kHidingK = 1024;
// The time to choose and sort the experts, set by hand from a prompt's trace. A slot is one choice of a
// token.
constexpr double kRouting = 4;
constexpr double kRoutedSlot = 0.8e-3;

// The cost models were fitted to an H100, and cannot tell its L2 from its memory, so they plan for that
// memory. Another device's memory changes a time as it changes the roofline floor, in proportion to how near
// the kernel comes to that floor.
double with_own_memory(double microseconds, const Work& work, const Profile& device) {
  Profile planned = device;
  planned.bytes_per_us = kH100BytesPerUs;
  const double floor = planned.floor_us(work);
  const double change = device.floor_us(work) - floor;
  return microseconds + change * std::min(floor / microseconds, microseconds / floor);
}

Gpu gpu_of(const Profile& device) {
  Gpu gpu{.hopper = true,
          .sm_count = static_cast<int>(device.processors),
          .l2_bytes = static_cast<int64_t>(device.cache_bytes),
          .bytes_per_second = kH100.bytes_per_second};
  for (int size = 1; size <= kMaxClusterSize; ++size)
    gpu.resident_clusters[size] = kH100.resident_clusters[size] * gpu.sm_count / kH100.sm_count;
  return gpu;
}

Matrix dense(int64_t rows, int64_t columns, int64_t inner = 1, Dtype dtype = Dtype::kBfloat16) {
  return {placeholder_address(), dtype, columns, 1, {inner * rows * columns, rows * columns}};
}

Operand operand_of(const Work& work, int64_t rows, int64_t block_rows) {
  if (work.value_bytes > 1)
    return {dense(rows, work.k, work.batch, work.tf32 ? Dtype::kFloat32 : Dtype::kBfloat16)};
  return {
      .values = dense(rows, work.k, work.batch, Dtype::kFloat8E4m3),
      .scales = dense(ceil_div(rows, block_rows), ceil_div(work.k, kScaleBlock), work.batch, Dtype::kFloat32),
      .block_rows = block_rows,
      .block_columns = kScaleBlock};
}

GemmProblem gemm_of(const Work& work, const Fusion& fusion) {
  const Matrix out =
      dense(work.rows, work.columns, work.batch, work.tf32 ? Dtype::kFloat32 : Dtype::kBfloat16);
  return {.m = work.rows,
          .n = work.columns,
          .k = work.k,
          .batch_sizes = {1, work.batch},
          .a = operand_of(work, work.rows, 1),
          .b = operand_of(work, work.columns, kScaleBlock),
          .out = out,
          .epilogue = {.activation = {fusion.activates ? ActivationKind::kGelu : ActivationKind::kNone},
                       .residual = fusion.adds_residual ? out : Matrix{}}};
}

MlpProblem mlp_of(const Work& layer, int64_t outputs) {
  return {.rows = layer.rows,
          .inputs = layer.k,
          .hidden = layer.columns,
          .outputs = outputs,
          .x = dense(layer.rows, layer.k),
          .w1 = dense(layer.columns, layer.k),
          .w2 = dense(outputs, layer.columns),
          .out = dense(layer.rows, outputs)};
}

ConvProblem conv_of(const Work& work, const Fusion& fusion) {
  const int64_t upsample = fusion.upsamples ? 2 : 1;
  const auto axis = [&](int64_t input, int64_t output, int64_t filter_size) {
    const int64_t padded = (output - 1) * work.stride + filter_size;
    return WindowAxis{input, output, filter_size, work.stride,
                      std::max<int64_t>(0, (padded - input + 1) / 2)};
  };
  const int64_t channels = work.k / work.groups;
  return {.windows = {.images = work.batch,
                      .groups = work.groups,
                      .channels = channels,
                      .upsample = upsample,
                      .along_h = axis(work.height, work.out_height, work.filter_size_h),
                      .along_w = axis(work.width, work.out_width, work.filter_size_w),
                      .x = dense(work.width / upsample, work.k, work.height / upsample)},
          .filters = work.columns / work.groups,
          .weight = dense(work.filter_size_w, channels, work.filter_size_h),
          .out = dense(work.out_width, work.columns, work.out_height)};
}

AttentionProblem attention_of(const Work& work) {
  const Matrix queries = dense(work.rows, work.k, work.heads);
  const Matrix keys = dense(work.columns, work.k, work.kv_heads);
  return {.sequences = static_cast<int>(work.batch),
          .heads = static_cast<int>(work.heads),
          .kv_heads = static_cast<int>(work.kv_heads),
          .queries = static_cast<int>(work.rows),
          .keys = static_cast<int>(work.columns),
          .head_dim = static_cast<int>(work.k),
          .head_dim_v = static_cast<int>(work.k),
          .right = work.causal ? 0 : kLongestAttentionAxis,
          .q = queries,
          .k = keys,
          .v = keys,
          .out = queries};
}

template <class Correct>
std::optional<double> of_the_best(const std::vector<KernelEstimate>& kernels, Correct correct) {
  if (kernels.empty() || kernels[0].microseconds <= 0) return std::nullopt;
  return correct(kernels[0].microseconds);
}

double epilogue_microseconds(const Work& work, const Fusion& fusion) {
  const double activation = kTranscendentalResult * work.results() * std::min(1.0, kHidingK / work.k);
  return (fusion.adds_residual ? kResidual : 0) + (fusion.transcendental ? activation : 0);
}

double depthwise_microseconds(const Work& work, const Fusion& fusion, const Profile& device,
                              double filter_area) {
  return kDepthwise.at(work, device, work.results(),
                       filter_area * (work.stride > 1 ? kStridedDepthwise : 1)) +
         (fusion.transcendental ? kDepthwiseTranscendental * work.results() / device.processors : 0);
}

double conv_microseconds(Work work, const Fusion& fusion, const Profile& device) {
  if (work.is_depthwise()) return depthwise_microseconds(work, fusion, device, work.filter_volume());
  // The frames of a filter lengthen K, as more channels would.
  work.k *= std::exchange(work.filter_size_d, 1);
  const double filter_area = work.filter_volume();
  const double windows = work.results() / work.columns;
  const std::vector<KernelEstimate> kernels = gpu_conv_kernels(conv_of(work, fusion), gpu_of(device), {});
  const std::optional<double> gemm =
      of_the_best(kernels, [&](double time) { return with_own_memory(kConvSlowdown * time, work, device); });
  if (!gemm)
    return kFewChannels.at(work, device, windows * ceil_div(work.columns, kFewChannelsFilters), filter_area);
  const int64_t channels = work.k / work.groups;
  const auto copy = [&](double lines) {
    const double unit = channels % kUnitValues == 0 ? kUnfoldedUnit : kGatheredUnit;
    return unit * lines * kLineValues / kUnitValues / device.processors;
  };
  if (kernels[0].name.starts_with("unfolded"))
    return *gemm + device.launch_us + copy(windows * std::ceil(filter_area * work.k / kLineValues));
  const bool is_plain_gemm = filter_area == 1 && work.stride == 1;
  if (is_plain_gemm || !kernels[0].name.starts_with("implicit")) return *gemm + kConvLaunch;
  const auto [x_copy, weight_copy] = as_gemm(conv_of(work, fusion), true, placeholder_address()).copies;
  const double lines = static_cast<double>(weight_copy.bytes()) / kLineValues / work.value_bytes;
  return *gemm + kConvLaunch + (lines > 0 ? kWeightCopy + copy(lines) : 0);
}

// A residual's bytes add to the time as far as memory bounds the convolution.
double residual_microseconds(const Work& work, double microseconds, const Profile& device) {
  constexpr double kOverMemoryTime = 1.25;
  const double bound = std::min(1.0, kOverMemoryTime * work.bytes() / device.bytes_per_us / microseconds);
  return bound * kOverMemoryTime * work.results() * work.value_bytes / device.bytes_per_us;
}

// Planning counts in 32 bits, and no array that fits a card's memory comes near this.
bool can_plan(const Work& work) {
  constexpr double kMaxBytes = 0x1p38;
  return work.bytes() < kMaxBytes && work.k < kLongestAttentionAxis / work.filter_size_d &&
         std::max({work.batch * work.heads, work.rows, work.columns, work.k}) < kLongestAttentionAxis;
}

}  // namespace

std::optional<double> own_microseconds(const Work& work, const Fusion& fusion, const Profile& device) {
  if (work.kind == Kind::kRowNorm) return kRowNorm.at(work, device);
  if (work.kind == Kind::kGroupNorm) return kGroupNorm.at(work, device);
  if (!work.on_tensor_cores() || !can_plan(work)) return std::nullopt;
  const Gpu gpu = gpu_of(device);
  if (fusion.mlp_outputs > 0)
    return of_the_best(gpu_mlp_kernels(mlp_of(work, fusion.mlp_outputs), gpu, {}),
                       [&](double time) { return time + epilogue_microseconds(work, fusion); });
  if (work.kind == Kind::kLinear)
    return of_the_best(gpu_gemm_kernels(gemm_of(work, fusion), gpu, {.allow_tf32 = true}), [&](double time) {
      const double routing = fusion.routes ? kRouting + kRoutedSlot * work.results() / work.columns : 0;
      return routing + with_own_memory(kGemm.of(time), work, device) + epilogue_microseconds(work, fusion);
    });
  if (work.value_bytes != 2) return std::nullopt;
  if (work.kind == Kind::kAttention)
    return of_the_best(gpu_attention_kernels(attention_of(work), gpu, {}), [&](double time) {
      return with_own_memory(kAttention.of(time) * (work.masked ? kMaskSlowdown : 1), work, device);
    });
  if (work.kind != Kind::kConv) return std::nullopt;
  const double time = conv_microseconds(work, fusion, device);
  return time + (fusion.adds_residual ? residual_microseconds(work, time, device) : 0);
}

bool fuses_mlp(const Work& layer, int64_t outputs, const Profile& device) {
  return layer.value_bytes == 2 && can_plan(layer) && gpu_fuses(mlp_of(layer, outputs), gpu_of(device), {});
}

}  // namespace ridgeline::sim
