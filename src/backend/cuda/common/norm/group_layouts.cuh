// Two layouts in which a block walks its slice of a group norm: once for the statistics, and once to write.
#pragma once

#include "backend/cuda/common/norm/group_parts.cuh"
#include "backend/cuda/common/quantize/packed_vector.cuh"

namespace ridgeline::gpu {

// The channels-last layout. A thread keeps one vector of channels, and strides over the pixels.
template <Dtype kDtype>
class ChannelStrip {
 public:
  static constexpr int kThreads = kGroupNormThreads;
  static constexpr int kBlocksPerSm = size_of(kDtype) == 2 ? 3 : 2;
  static constexpr bool kHolds = false;

  RL_DEVICE ChannelStrip(const GroupParams& params, const Slice& slice) : params_(params), slice_(slice) {
    const auto [lane, vector] = params.vectors.divide(static_cast<int>(threadIdx.x));
    lane_ = lane;
    in_strip_ = vector * kVectorValues;
    channel_ = slice.first_group * params.problem.channels + in_strip_;
    const auto [each, longer] = params.lanes.divide(static_cast<int>(slice.pixels));
    count_ = lane < params.lanes.divisor() ? each + (lane < longer ? 1 : 0) : 0;
  }

  // Loads the weight and bias. They stay packed, since upcasting them would wait for the loads.
  RL_DEVICE void fetch() {
    const GroupNormProblem& problem = params_.problem;
    const auto load = [&](const Matrix& factors) {
      return Packed::at(factors.data + channel_ * size_of(kDtype),
                        params_.packed_factors && factors.present());
    };
    packed_weight_ = load(problem.weight);
    packed_bias_ = load(problem.bias);
  }

  // Returns the moments of this team's group.
  RL_DEVICE Part measure(const Team& team) const {
    GroupShared& shared = GroupShared::get();
    float count = 0;
    VectorValues mean = {};
    VectorValues square = {};
    sweep([&](const Packed& vector) {
      count += 1;
      const float share = ptx::FastMath::reciprocal(count);
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) {
        const float distance = vector[i] - mean[i];
        mean[i] = fmaf(distance, share, mean[i]);
        square[i] = fmaf(distance, vector[i] - mean[i], square[i]);
      }
    });
    // Parts are stored as [channel][lane], so that those of one group are contiguous.
    const int lanes = params_.lanes.divisor();
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      if (lane_ < lanes) shared.parts[(in_strip_ + i) * lanes + lane_] = {count, mean[i], square[i]};
    }
    __syncthreads();
    const int channels = params_.channels.divisor();
    const int parts = team.index() < params_.plan.strip_groups ? lanes * channels : 0;
    const Part* first = &shared.parts[team.index() * parts];
    return merged(team, parts, static_cast<float>(slice_.pixels) * static_cast<float>(channels),
                  [&](int index) { return first[index]; });
  }

  RL_DEVICE void adopt(const Statistics* by_group) {
    upcast_factors(params_.problem.weight, packed_weight_, 1, weight_);
    upcast_factors(params_.problem.bias, packed_bias_, 0, bias_);
    auto [group, in_group] = params_.channels.divide(in_strip_);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      mean_[i] = by_group[group].mean;
      weight_[i] *= by_group[group].factor;
      if (++in_group == params_.channels.divisor()) {
        in_group = 0;
        ++group;
      }
    }
  }

  template <class Function>
  RL_DEVICE void write(Function&& activation) const {
    const Matrix& out = params_.problem.out;
    std::byte* address = first_vector(out);
    sweep([&](const Packed& vector) {
      normalised(vector, activation).store(address);
      address += step(out);
    });
  }

 protected:
  using Packed = PackedVector<kDtype>;

  template <class Function>
  RL_DEVICE Packed normalised(const Packed& vector, Function&& activation) const {
    VectorValues values;
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i)
      values[i] = activation(fmaf(vector[i] - mean_[i], weight_[i], bias_[i]));
    return Packed::rounded(values);
  }

  RL_DEVICE void upcast_factors(const Matrix& factors, const Packed& fetched, float if_absent,
                                VectorValues& values) const {
    if (!params_.packed_factors && factors.present())
      return load_vector(factors, {{}, 0, channel_, kVectorValues}, values);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] = factors.present() ? fetched[i] : if_absent;
  }

  RL_DEVICE std::byte* first_vector(const Matrix& images) const {
    return images.data + (slice_.image * images.batch_strides.outer +
                          (slice_.first_pixel + lane_) * images.row_stride + channel_) *
                             size_of(kDtype);
  }
  RL_DEVICE int64_t step(const Matrix& images) const {
    return params_.lanes.divisor() * images.row_stride * size_of(kDtype);
  }

  // Calls `use` on each of the thread's vectors. A register is reloaded as soon as it has been used, so that
  // loads stay in flight.
  template <class Use>
  RL_DEVICE void sweep(Use&& use) const {
    constexpr int kInFlight = 64 / Packed::kBytes;
    const Matrix& x = params_.problem.x;
    const std::byte* address = first_vector(x);
    Packed vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, address += step(x)) vectors[i] = Packed::at(address, i < count_);
#pragma unroll 1
    for (int left = count_; left > 0; left -= kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, address += step(x)) {
        if (i >= left) break;
        use(vectors[i]);
        if (i + kInFlight < left) vectors[i] = Packed::at(address);
      }
    }
  }

  const GroupParams& params_;
  const Slice& slice_;
  int lane_;
  int count_;  // The number of pixels that this thread takes.
  int in_strip_;
  int64_t channel_;
  Packed packed_weight_{};
  Packed packed_bias_{};
  VectorValues mean_;
  VectorValues weight_;
  VectorValues bias_;
};

// The layout for any strides. A block takes one group, in vectors along each channel's pixels.
class Planes {
 public:
  static constexpr int kThreads = kGroupNormThreads;
  static constexpr int kBlocksPerSm = 3;
  static constexpr bool kHolds = false;

  RL_DEVICE Planes(const GroupParams& params, const Slice& slice) : problem_(params.problem), slice_(slice) {}

  RL_DEVICE static void fetch() {}

  RL_DEVICE Part measure(const Team& team) const {
    GroupShared& shared = GroupShared::get();
    Part own{};
    sweep([&](const VectorSpan& span, const VectorValues& values) {
      Part part{static_cast<float>(span.length), 0, 0};
#pragma unroll
      for (int i = 1; i < kVectorValues; ++i) part.mean += i < span.length ? values[i] - values[0] : 0;
      part.mean = fmaf(part.mean, ptx::FastMath::reciprocal(part.count), values[0]);
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) {
        const float distance = i < span.length ? values[i] - part.mean : 0;
        part.squares = fmaf(distance, distance, part.squares);
      }
      own.add(part);
    });
    shared.parts[threadIdx.x] = own;
    __syncthreads();
    return merged(team, kGroupNormThreads, static_cast<float>(slice_.pixels * problem_.channels),
                  [&](int index) { return shared.parts[index]; });
  }

  RL_DEVICE void adopt(const Statistics* by_group) { group_ = by_group[0]; }

  template <class Function>
  RL_DEVICE void write(Function&& activation) const {
    sweep([&](const VectorSpan& span, VectorValues& values) {
      const float weight =
          group_.factor * (problem_.weight.present() ? problem_.weight.load({}, 0, span.row) : 1.0F);
      const float bias = problem_.bias.present() ? problem_.bias.load({}, 0, span.row) : 0.0F;
#pragma unroll
      for (float& value : values) value = activation(fmaf(value - group_.mean, weight, bias));
      store_vector(problem_.out.transposed(), span, values);
    });
  }

 private:
  template <class Use>
  RL_DEVICE void sweep(Use&& use) const {
    const int64_t per_channel = ceil_div(slice_.pixels, kVectorValues);
    for (int64_t i = threadIdx.x; i < per_channel * problem_.channels; i += kGroupNormThreads) {
      const int64_t pixel = i % per_channel * kVectorValues;
      const VectorSpan span{{slice_.image, 0},
                            slice_.first_group * problem_.channels + i / per_channel,
                            slice_.first_pixel + pixel,
                            static_cast<int>(smaller<int64_t>(kVectorValues, slice_.pixels - pixel))};
      VectorValues values;
      load_vector(problem_.x.transposed(), span, values);
      use(span, values);
    }
  }

  const GroupNormProblem& problem_;
  const Slice& slice_;
  Statistics group_{};
};

}  // namespace ridgeline::gpu
