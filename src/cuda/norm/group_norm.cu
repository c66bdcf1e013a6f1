// Group norm. A block measures its slice, and then reads it again, from L2 as a rule, to write the result.
#include <bit>

#include "core/moments.h"
#include "cuda/norm/launch.h"
#include "cuda/norm/team.cuh"
#include "cuda/ptx/execution.cuh"
#include "cuda/quantize/packed_run.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = kGroupNormThreads;

using Part = Moments<float>;

struct GroupParams {
  GroupNormProblem problem;
  GpuGroupNormPlan plan;
  FastDivisor channels;  // Of a group, if it lies in a strip.
  FastDivisor runs;      // Of one pixel of a strip.
  int lanes;             // The pixels that a block takes at once.
  int team;              // For each group of a strip.
  int64_t strips;        // Of an image.
  int64_t blocks;
  Part* parts;  // Null if there is one slice.
  bool measures_only;
};

struct Slice {
  int64_t image;
  int64_t first_group;
  int index;
  int64_t first_pixel;
  int64_t pixels;
};

// Of `total` values in so many parts, of which the first is not empty.
template <class PartAt>
RL_DEVICE Part merged(const Team& team, int parts, float total, PartAt&& part_at) {
  const float pivot = parts > 0 ? part_at(0).mean : 0;
  const float inverse = ptx::FastMath::reciprocal(total);
  float shift = 0;
#pragma unroll 4
  for (int i = team.member(); i < parts; i += team.size()) {
    const Part part = part_at(i);
    shift = fmaf(part.count * inverse, part.mean - pivot, shift);
  }
  const float mean = pivot + team.sum(shift);
  float squares = 0;
#pragma unroll 4
  for (int i = team.member(); i < parts; i += team.size()) {
    const Part part = part_at(i);
    const float distance = part.mean - mean;
    squares += fmaf(part.count * distance, distance, part.squares);
  }
  return {total, mean, team.sum(squares)};
}

struct Statistics {
  float mean;
  float factor;
};

// A thread keeps to one run of channels, on every so many pixels.
template <Dtype kDtype>
class ChannelStrip {
 public:
  RL_DEVICE ChannelStrip(const GroupParams& params, const Slice& slice) : params_(params), slice_(slice) {
    const auto [lane, run] = params.runs.divide(static_cast<int>(threadIdx.x));
    lane_ = lane;
    in_strip_ = run * kRunValues;
    channel_ = slice.first_group * params.problem.channels + in_strip_;
  }

  RL_DEVICE void fetch_factors() {
    const GroupNormProblem& problem = params_.problem;
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      weight_[i] = 1;
      bias_[i] = 0;
    }
    if (problem.weight.present()) load_run(problem.weight, {{}, 0, channel_, kRunValues}, weight_);
    if (problem.bias.present()) load_run(problem.bias, {{}, 0, channel_, kRunValues}, bias_);
  }

  // Of this team's group.
  RL_DEVICE Part measure(const Team& team) const {
    __shared__ __align__(16) float means[kThreads * kRunValues];
    __shared__ __align__(16) float squares[kThreads * kRunValues];
    __shared__ float counts[kThreads];
    float count = 0;
    RunValues mean = {};
    RunValues square = {};
    sweep([&](const Packed& run, int64_t /*pixel*/) {
      count += 1;
      const float share = ptx::FastMath::reciprocal(count);
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) {
        const float distance = run[i] - mean[i];
        mean[i] = fmaf(distance, share, mean[i]);
        square[i] = fmaf(distance, run[i] - mean[i], square[i]);
      }
    });
    using Floats = PackedRun<Dtype::kFloat32>;
    Floats::rounded(mean).store(reinterpret_cast<std::byte*>(&means[threadIdx.x * kRunValues]));
    Floats::rounded(square).store(reinterpret_cast<std::byte*>(&squares[threadIdx.x * kRunValues]));
    counts[threadIdx.x] = count;
    __syncthreads();
    const int channels = params_.channels.divisor();
    const int parts = team.index() < params_.plan.strip_groups ? params_.lanes * channels : 0;
    return merged(team, parts, static_cast<float>(slice_.pixels * channels), [&](int index) {
      const auto [lane, channel] = params_.channels.divide(index);
      const int at = lane * params_.runs.divisor() * kRunValues + team.index() * channels + channel;
      return Part{counts[at / kRunValues], means[at], squares[at]};
    });
  }

  template <class Function>
  RL_DEVICE void write(const Statistics* by_group, Function&& activation) {
    RunValues mean;
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      const Statistics group = by_group[params_.channels.divide(in_strip_ + i).quotient];
      mean[i] = group.mean;
      weight_[i] *= group.factor;
    }
    const Matrix& out = params_.problem.out;
    std::byte* first = out.address({slice_.image, 0}, slice_.first_pixel, channel_);
    sweep([&](const Packed& run, int64_t pixel) {
      RunValues values;
#pragma unroll
      for (int i = 0; i < kRunValues; ++i)
        values[i] = activation(fmaf(run[i] - mean[i], weight_[i], bias_[i]));
      Packed::rounded(values).store(first + pixel * out.row_stride * size_of(kDtype));
    });
  }

 private:
  using Packed = PackedRun<kDtype>;

  template <class Use>
  RL_DEVICE void sweep(Use&& use) const {
    constexpr int kInFlight = 128 / Packed::kBytes;
    if (lane_ >= params_.lanes) return;
    const Matrix& x = params_.problem.x;
    const std::byte* address = x.address({slice_.image, 0}, slice_.first_pixel + lane_, channel_);
    const int64_t step = params_.lanes * x.row_stride * size_of(kDtype);
    for (int64_t first = lane_; first < slice_.pixels; first += kInFlight * params_.lanes) {
      const auto left = static_cast<int>(smaller<int64_t>(slice_.pixels - first, kInFlight * kThreads));
      Packed runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, address += step)
        runs[i] = Packed::at(address, i * params_.lanes < left);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i * params_.lanes >= left) break;
        use(runs[i], first + i * params_.lanes);
      }
    }
  }

  const GroupParams& params_;
  const Slice& slice_;
  int lane_;
  int in_strip_;
  int64_t channel_;
  RunValues weight_;
  RunValues bias_;
};

// One group in any layout, as runs along each channel's pixels.
class Planes {
 public:
  RL_DEVICE Planes(const GroupParams& params, const Slice& slice) : problem_(params.problem), slice_(slice) {}

  RL_DEVICE static void fetch_factors() {}

  RL_DEVICE Part measure(const Team& team) const {
    __shared__ Part by_thread[kThreads];
    Part own{};
    sweep([&](const Run& run, const RunValues& values) {
      Part part{static_cast<float>(run.length), 0, 0};
#pragma unroll
      for (int i = 1; i < kRunValues; ++i) part.mean += i < run.length ? values[i] - values[0] : 0;
      part.mean = fmaf(part.mean, ptx::FastMath::reciprocal(part.count), values[0]);
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) {
        const float distance = i < run.length ? values[i] - part.mean : 0;
        part.squares = fmaf(distance, distance, part.squares);
      }
      own.add(part);
    });
    by_thread[threadIdx.x] = own;
    __syncthreads();
    return merged(team, kThreads, static_cast<float>(slice_.pixels * problem_.channels),
                  [&](int index) { return by_thread[index]; });
  }

  template <class Function>
  RL_DEVICE void write(const Statistics* by_group, Function&& activation) const {
    const Statistics group = by_group[0];
    sweep([&](const Run& run, RunValues& values) {
      const float weight =
          group.factor * (problem_.weight.present() ? problem_.weight.load({}, 0, run.row) : 1.0F);
      const float bias = problem_.bias.present() ? problem_.bias.load({}, 0, run.row) : 0.0F;
#pragma unroll
      for (float& value : values) value = activation(fmaf(value - group.mean, weight, bias));
      store_run(problem_.out.transposed(), run, values);
    });
  }

 private:
  template <class Use>
  RL_DEVICE void sweep(Use&& use) const {
    const int64_t per_channel = ceil_div(slice_.pixels, kRunValues);
    for (int64_t i = threadIdx.x; i < per_channel * problem_.channels; i += kThreads) {
      const int64_t pixel = i % per_channel * kRunValues;
      const Run run{{slice_.image, 0},
                    slice_.first_group * problem_.channels + i / per_channel,
                    slice_.first_pixel + pixel,
                    static_cast<int>(smaller<int64_t>(kRunValues, slice_.pixels - pixel))};
      RunValues values;
      load_run(problem_.x.transposed(), run, values);
      use(run, values);
    }
  }

  const GroupNormProblem& problem_;
  const Slice& slice_;
};

// Neighbouring blocks take the strips of the same pixels.
RL_DEVICE Slice slice_at(const GroupParams& params, int64_t block) {
  const int64_t all_slices = block / params.strips;
  const auto index = static_cast<int>(all_slices % params.plan.slices);
  const int64_t first_pixel = index * params.plan.slice_pixels;
  return {all_slices / params.plan.slices, block % params.strips * params.plan.strip_groups, index,
          first_pixel, smaller(params.plan.slice_pixels, params.problem.pixels - first_pixel)};
}

template <class Layout>
__global__ void __launch_bounds__(kThreads, 2) group_norm(const __grid_constant__ GroupParams params) {
  __shared__ Statistics by_group[kMostStripGroups];
  const GroupNormProblem& problem = params.problem;
  const Team team(params.team);
  const bool has_group = team.index() < params.plan.strip_groups;
  for (int64_t block = blockIdx.x; block < params.blocks; block += gridDim.x) {
    const Slice slice = slice_at(params, block);
    const int64_t first_part =
        (slice.image * problem.groups + slice.first_group + team.index()) * params.plan.slices;
    Layout layout(params, slice);
    __syncthreads();
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (!params.measures_only) layout.fetch_factors();
    const Part whole = params.parts == nullptr || params.measures_only
                           ? layout.measure(team)
                           : merged(team, has_group ? params.plan.slices : 0,
                                    static_cast<float>(problem.pixels * problem.channels),
                                    [&](int index) { return params.parts[first_part + index]; });
    const bool leads = has_group && team.member() == 0;
    if (params.measures_only) {
      if (leads) params.parts[first_part + slice.index] = whole;
      continue;
    }
    if (leads) by_group[team.index()] = {whole.mean, whole.inverse_deviation(problem.epsilon)};
    __syncthreads();
    if (problem.activation.kind == ActivationKind::kNone)
      layout.write(by_group, [](float value) { return value; });
    visit_activation<ptx::FastMath>(problem.activation,
                                    [&](auto function) { layout.write(by_group, function); });
  }
}

auto strip_kernel(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return &group_norm<ChannelStrip<Dtype::kFloat32>>;
  return dtype == Dtype::kFloat16 ? &group_norm<ChannelStrip<Dtype::kFloat16>>
                                  : &group_norm<ChannelStrip<Dtype::kBfloat16>>;
}

}  // namespace

void launch_group_norm(const Queue& queue, const GroupNormProblem& problem, const GpuGroupNormPlan& plan,
                       std::byte* workspace) {
  const int channels = plan.channels_last ? static_cast<int>(problem.channels) : kRunValues;
  const int runs = plan.strip_groups * channels / kRunValues;
  const int64_t strips = problem.groups / plan.strip_groups;
  GroupParams params{problem,
                     plan,
                     FastDivisor(channels),
                     FastDivisor(runs),
                     kThreads / runs,
                     kThreads / static_cast<int>(std::bit_ceil<unsigned>(plan.strip_groups)),
                     strips,
                     problem.images * strips * plan.slices,
                     plan.slices > 1 ? reinterpret_cast<Part*>(workspace) : nullptr};
  const auto kernel = plan.channels_last ? strip_kernel(problem.x.dtype) : &group_norm<Planes>;
  for (const bool measures_only : {true, false}) {
    if (measures_only && params.parts == nullptr) continue;
    params.measures_only = measures_only;
    launch(queue, reinterpret_cast<const void*>(kernel),
           {looping_grid(params.blocks, queue.gpu, plan.sm_limit), kThreads}, &params);
  }
}

}  // namespace ridgeline::gpu
