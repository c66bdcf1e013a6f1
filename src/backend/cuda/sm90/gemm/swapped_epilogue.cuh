// The epilogue of a swapped tile, as core/epilogue.h defines it. A strip's partial sums, from all consumers
// and splits, meet in one block's DSMEM reduction buffer, and are added there in a fixed order.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"
#include "backend/cuda/sm90/gemm/tile_bias.cuh"

namespace ridgeline::gpu {

template <class Traits>
class SwappedEpilogue {
 public:
  RL_DEVICE SwappedEpilogue(const SwappedGemmParams& params, const ConsumerWarp& warp,
                            ClusterPosition position, std::byte* shared)
      : params_(params),
        strip_(warp.index, params.epilogue),
        lane_(warp.lane),
        split_(position.split),
        shared_(shared) {}

  // Called by one thread of each consumer warp.
  RL_DEVICE static void initialise_barriers(const GemmParams& params, int warp, std::byte* shared) {
    if (params.scheduler.cluster().splits > 1) barrier(params, warp, shared).initialise(1);
  }

  RL_DEVICE static void prefetch_maps(const GemmParams& /*params*/) {}
  RL_DEVICE static int deferred_store_count() { return 1; }
  RL_DEVICE static void during_last_stage() {}
  RL_DEVICE static void before_exit() {}

  // Loads the bias and the global scale of this thread's columns, so that the end of the tile does not wait
  // for them.
  RL_DEVICE void run_deferred_store(const WorkItem& work, int /*index*/) {
    ptx::wait_for_previous_kernel();
    const Epilogue& epilogue = params_.epilogue;
    const Matrix& global = params_.b_global_scale;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int column = work.column + min(strip_.column(lane_ / 4, h), work.valid_columns - 1);
      const Matrix& bias = strip_.is_up(h) ? epilogue.bias_up : epilogue.bias;
      if (has_column_bias(epilogue))
        bias_bits_[h] = load_bits(bias.address(work.batch(), 0, column), bias.dtype);
      if (global.present())
        global_scales_[h] =
            read_at<float>(global.address(work.batch(), params_.b_row(strip_.is_up(h), column), 0));
    }
  }

  RL_DEVICE void after_mainloop(const WorkItem& work, const typename Traits::Accumulators& acc) const {
    if (strip_.column(0, 0) >= work.valid_columns) return;
    const int parts = params_.scheduler.cluster().splits * Traits::kWays;
    const Epilogue& epilogue = params_.epilogue;
    const int first_row = strip_.way * kGroupRows + lane_ % 4 * 2;
    const int column = strip_.column(lane_ / 4, 0);
    Place place{.rows = work.valid_rows - first_row,
                .columns = {column < work.valid_columns,
                            !strip_.gated && column + column_step() < work.valid_columns}};
    const auto cursor = [&](const Matrix& matrix) {
      return matrix.address(work.batch(), work.row + first_row, work.column + column);
    };
    std::byte* out = cursor(params_.out);
    // Adding -0 changes no value, not even a zero's sign.
    float biases[2] = {-0.0F, -0.0F};
    if (has_column_bias(epilogue)) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        biases[h] = epilogue.bias_scale * upcast(bias_bits_[h], epilogue.bias.dtype);
    }
    const bool plain = epilogue.activation.kind == ActivationKind::kNone && !epilogue.residual.present() &&
                       (has_column_bias(epilogue) || !epilogue.bias.present());

    const float4* reduction_buffer = gather(acc, parts);
    if (reduction_buffer == nullptr) return;
    reduction_buffer += strip_.way * kWarpSize;
#pragma unroll 1
    for (int row = 0; row + strip_.way * kGroupRows < work.valid_rows; row += kRowStep) {
      float4 sum = *reduction_buffer;
#pragma unroll 1
      for (int part = 1; part < parts; ++part) {
        const float4 other = reduction_buffer[part * kPartVectors];
        sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
      }
      Values values = {{sum.x, sum.z}, {sum.y, sum.w}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = values[i / 2][i % 2];
        value = value * global_scales_[i % 2] * epilogue.alpha + biases[i % 2];
      }
      if (!plain) [[unlikely]] {
        finish(place, values, [&](const Matrix& matrix) { return cursor(matrix) + row * row_bytes(matrix); });
      }
      store(out, place, values);
      reduction_buffer += Traits::kWays * kWarpSize;
      out += kRowStep * row_bytes(params_.out);
      place.rows -= kRowStep;
    }
  }

 private:
  static constexpr int kGroupRows = 8;
  static constexpr int kGroups = Traits::kRows / kGroupRows;
  // A strip's warps take groups of rows round robin.
  static constexpr int kRowStep = Traits::kWays * kGroupRows;
  static constexpr int kPartVectors = kGroups * kWarpSize;

  RL_DEVICE static Barrier& barrier(const GemmParams& params, int strip, std::byte* shared) {
    return reinterpret_cast<Barrier*>(shared + params.layout.warp_barriers)[strip];
  }

  RL_DEVICE void synchronise_ways() const {
    constexpr int kFirstStripBarrier = 1;  // Barrier 0 is __syncthreads.
    if constexpr (Traits::kWays > 1)
      ptx::named_barrier_sync(kFirstStripBarrier + strip_.index, Traits::kWays * kWarpSize);
  }

  // Returns this lane's place in the reduction buffer once all partial sums are there, or null if another
  // block reduces the strip.
  RL_DEVICE const float4* gather(const typename Traits::Accumulators& acc, int parts) const {
    const auto [owned_before, owner] = params_.scheduler.splits().divide(strip_.index);
    float4* reduction_buffer = reinterpret_cast<float4*>(shared_ + params_.layout.partial_sums) +
                               owned_before * parts * kPartVectors + lane_;
    float4* own = reduction_buffer + (split_ * Traits::kWays + strip_.way) * kPartVectors;
    Barrier& arrived = barrier(params_, strip_.index, shared_);
    if (split_ != owner) {
      const uint32_t destination = ptx::address_in_block(own, owner);
      const uint32_t counter = ptx::address_in_block(&arrived, owner);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        ptx::send(destination + i * kWarpSize * sizeof(float4), counter, acc[4 * i], acc[4 * i + 1],
                  acc[4 * i + 2], acc[4 * i + 3]);
      }
      return nullptr;
    }
    const bool is_split = parts > Traits::kWays;
    if (is_split && strip_.way == 0 && lane_ == 0)
      arrived.arrive_expecting((parts - Traits::kWays) * kPartVectors * sizeof(float4));
    if (!is_split) synchronise_ways();  // The strip's other warps may still be reading the previous tile.
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      own[i * kWarpSize] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
    synchronise_ways();
    if (is_split) arrived.wait(0);
    return reduction_buffer;
  }

  // A thread's results: [c][h] is in its row c and its column h.
  using Values = float[2][2];

  // Which of a thread's Values are inside the result.
  struct Place {
    int rows;
    bool columns[2];
  };

  RL_DEVICE int column_step() const { return strip_.column(0, 1) - strip_.column(0, 0); }
  RL_DEVICE static int64_t row_bytes(const Matrix& matrix) {
    return matrix.row_stride * size_of(matrix.dtype);
  }

  // Calls visit(value, address, type) for each value that is inside.
  template <class Visit>
  RL_DEVICE void for_each_in(const Matrix& matrix, std::byte* first, const Place& place, Values& values,
                             Visit&& visit) const {
    visit_dtype(matrix.dtype, [&](auto dtype) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t offset = i / 2 * matrix.row_stride + i % 2 * column_step() * matrix.column_stride;
        if (i / 2 < place.rows && place.columns[i % 2])
          visit(values[i / 2][i % 2], first + offset * size_of(dtype.kValue), dtype.kValue);
      }
    });
  }

  // Applies everything that follows a bias along the columns: any other bias, the activation and the
  // residual.
  template <class Find>
  RL_DEVICE void finish(const Place& place, Values& values, Find&& first_of) const {
    const Epilogue& epilogue = params_.epilogue;
    const auto add = [&](const Matrix& matrix, float scale) {
      for_each_in(matrix, first_of(matrix), place, values,
                  [&](float& value, std::byte* address, Dtype dtype) {
                    value += scale * upcast(load_bits(address, dtype), dtype);
                  });
    };
    if (epilogue.bias.present() && !has_column_bias(epilogue)) add(epilogue.bias, epilogue.bias_scale);
    visit_activation<ptx::FastMath>(epilogue.activation, [&](auto function) {
#pragma unroll
      for (auto& [first, second] : values) {
        first = function(first);
        if (strip_.gated) first *= gate_factor<ptx::FastMath>(second, epilogue.activation);
        second = function(second);
      }
    });
    if (epilogue.residual.present()) add(epilogue.residual, epilogue.residual_scale);
    if (epilogue.relu_after_residual) {
#pragma unroll
      for (auto& [first, second] : values) {
        first = ptx::FastMath::at_least(first, 0.0F);
        second = ptx::FastMath::at_least(second, 0.0F);
      }
    }
  }

  RL_DEVICE void store(std::byte* first, const Place& place, Values& values) const {
    const Matrix& out = params_.out;
    if (Strip<Traits>::kPairs && params_.stores_pairs) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const auto [low, high] = values[c];
        const uint32_t pair = out.dtype == Dtype::kFloat16 ? ptx::round_pair<Dtype::kFloat16>(low, high)
                                                           : ptx::round_pair<Dtype::kBfloat16>(low, high);
        if (c < place.rows && place.columns[0]) write_at(first + c * out.row_stride * sizeof(uint16_t), pair);
      }
      return;
    }
    for_each_in(out, first, place, values, [](float value, std::byte* address, Dtype dtype) {
      store_bits(address, dtype, round_to(value, dtype));
    });
  }

  const SwappedGemmParams& params_;
  const Strip<Traits> strip_;
  const int lane_;
  const int split_;
  std::byte* shared_;
  uint32_t bias_bits_[2] = {};
  float global_scales_[2] = {1.0F, 1.0F};
};

}  // namespace ridgeline::gpu
