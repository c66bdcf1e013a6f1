// The epilogue's bias. A bias along the columns comes through a pipeline of its own, as scaled fp32, from a
// producer warp, so its address arithmetic and its latency never stop the tensor cores.
//
// With a scale, a tile takes both stages under the first one's barriers, and the second holds the scale.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

RL_DEVICE bool has_column_bias(const Epilogue& epilogue) {
  return epilogue.bias.present() && epilogue.bias.row_stride == 0;
}

template <class Traits>
RL_DEVICE bool has_scale(const Epilogue& epilogue) {
  static_assert(kBiasStages == 2);
  return !Traits::kGrouped && epilogue.scale.present();
}

template <class Traits>
RL_DEVICE bool uses_bias_pipeline(const Epilogue& epilogue) {
  return has_column_bias(epilogue) || has_scale<Traits>(epilogue);
}

template <class Traits>
RL_DEVICE Pipeline bias_pipeline(const GemmParams& params, std::byte* shared) {
  constexpr FastDivisor kStages(kBiasStages);
  return {shared + params.layout.bias, Traits::kColumns * sizeof(float),
          reinterpret_cast<Barrier*>(shared + params.layout.bias_barriers), kStages};
}

template <class Traits>
class BiasLoader {
 public:
  RL_DEVICE BiasLoader(const GemmParams& params, std::byte* shared)
      : epilogue_(params.epilogue), pipeline_(bias_pipeline<Traits>(params, shared)) {}

  RL_DEVICE static bool needed(const GemmParams& params) {
    return uses_bias_pipeline<Traits>(params.epilogue);
  }

  // Called by one thread.
  RL_DEVICE void initialise_barriers() {
    pipeline_.initialise(0, 1, kWarpSize, Traits::kWarpsPerTile * kWarpSize);
  }

  // Called by the whole warp.
  template <class Work>
  RL_DEVICE void serve(Work& items) {
    items.template for_each<true>([&](const WorkItem& work, bool /*last*/) { load(work); });
  }

  RL_DEVICE void load(const WorkItem& work) {
    if (has_scale<Traits>(epilogue_)) return load_with_scale(work);
    const Matrix& bias = epilogue_.bias;
    const int lane = ptx::lane_index();
    const bool gated = Traits::kAllowsGate && epilogue_.activation.gated();
    const std::byte* address = bias.address(work.batch(), 0, work.column + lane);
    visit_dtype(bias.dtype, [&](auto dtype) {
      const int64_t step = bias.column_stride * kWarpSize * size_of(dtype.kValue);
      int columns_left = work.valid_columns - lane;
      ptx::wait_for_previous_kernel();
      uint32_t bits[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i, address += step, columns_left -= kWarpSize) {
        if (gated && i == kPerLane / 2) {
          address += epilogue_.bias_up.data - bias.data - i * step;
          columns_left += i * kWarpSize;
        }
        bits[i] = columns_left > 0 ? load_bits(address, dtype.kValue) : 0;
      }
      pipeline_.producer_acquire();
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (const int column = i * kWarpSize + lane; column < Traits::kColumns) {
          reinterpret_cast<float*>(pipeline_.data())[column] =
              epilogue_.bias_scale * upcast(bits[i], dtype.kValue);
        }
      }
    });
    pipeline_.full(pipeline_.stage()).arrive();
    pipeline_.advance();
  }

 private:
  static constexpr int kPerLane = ceil_div(Traits::kColumns, kWarpSize);

  // Consumers compute acc * scale + bias, so a bias that is to be scaled is scaled here.
  RL_DEVICE void load_with_scale(const WorkItem& work) {
    ptx::wait_for_previous_kernel();
    pipeline_.producer_acquire();
    auto* const terms = reinterpret_cast<float*>(pipeline_.data());
#pragma unroll 1
    for (int column = ptx::lane_index(); column < Traits::kColumns; column += kWarpSize) {
      const int own = work.column + min(column, work.valid_columns - 1);
      float scale = 0;
      float bias = 0;
      if (work.valid_columns > 0 && work.valid_rows > 0) {
        scale = epilogue_.scale.load(work.batch(), 0, own);
        if (epilogue_.bias.present())
          bias = epilogue_.bias.load(work.batch(), 0, own) * (epilogue_.scale_comes_first ? 1 : scale);
      }
      terms[column] = bias;
      terms[Traits::kColumns + column] = scale;
    }
    pipeline_.full(0).arrive();
    pipeline_.advance();
    pipeline_.advance();
  }

  const Epilogue& epilogue_;
  Pipeline pipeline_;
};

// The consumer warp's side of the bias pipeline.
template <class Traits>
class TileBias {
 public:
  RL_DEVICE TileBias(const GemmParams& params, const ConsumerWarp& warp, std::byte* shared)
      : epilogue_(params.epilogue), warp_(warp), pipeline_(bias_pipeline<Traits>(params, shared)) {}

  // Every warp calls these for each of its tiles, whether or not it has rows there.
  RL_DEVICE void acquire() const {
    if (uses_bias_pipeline<Traits>(epilogue_)) pipeline_.consumer_wait();
  }
  RL_DEVICE void release() {
    if (uses_bias_pipeline<Traits>(epilogue_)) pipeline_.empty(pipeline_.stage()).arrive();
    skip();
  }
  RL_DEVICE void sit_out() {
    acquire();
    release();
  }
  // Steps over a tile that the other ping-pong consumer takes.
  RL_DEVICE void skip() {
    pipeline_.advance();
    if (has_scale<Traits>(epilogue_)) pipeline_.advance();
  }

  RL_DEVICE void add_to_columns(typename Traits::Accumulators& acc) const {
    if (!uses_bias_pipeline<Traits>(epilogue_)) return;
    const auto* pairs = stage_terms() + warp_.lane % 4;
    update(acc, [&](float sum, int, int i) {
      return sum + (i % 2 == 0 ? pairs[i / 4 * 4].x : pairs[i / 4 * 4].y);
    });
  }

  // Computes alpha * acc + bias in place, with any scale.
  RL_DEVICE void apply(const WorkItem& work, typename Traits::Accumulators& acc) const {
    if (has_scale<Traits>(epilogue_)) [[unlikely]] {
      const float2* pairs = stage_terms() + Traits::kColumns / 2 + warp_.lane % 4;
      update(acc, [&](float sum, int, int i) {
        return sum * (i % 2 == 0 ? pairs[i / 4 * 4].x : pairs[i / 4 * 4].y);
      });
    }
    if (epilogue_.alpha != 1.0F) [[unlikely]] {
      update(acc, [&](float sum, int, int) { return sum * epilogue_.alpha; });
    }
    add_to_columns(acc);
    if (has_row_bias()) {
      ptx::wait_for_previous_kernel();
      float by_row[Traits::kRowBlocks][2];
#pragma unroll
      for (int i = 0; i < 2 * Traits::kRowBlocks; ++i) {
        by_row[i / 2][i % 2] = row_bias(work, warp_.row + i / 2 * kMmaRows + i % 2 * 8 + warp_.lane / 4);
      }
      update(acc, [&](float sum, int block, int i) { return sum + by_row[block][i / 2 % 2]; });
    }
  }

 private:
  template <class Function>
  RL_DEVICE static void update(typename Traits::Accumulators& acc, Function&& function) {
#pragma unroll
    for (int i = 0; i < Traits::kColumns / 2; ++i) {
#pragma unroll
      for (int block = 0; block < Traits::kRowBlocks; ++block)
        acc[block][i] = function(acc[block][i], block, i);
    }
  }

  RL_DEVICE const float2* stage_terms() const { return reinterpret_cast<const float2*>(pipeline_.data()); }

  RL_DEVICE bool has_row_bias() const { return epilogue_.bias.present() && !has_column_bias(epilogue_); }

  RL_DEVICE float row_bias(const WorkItem& work, int row) const {
    return row < work.valid_rows ? epilogue_.bias_scale * epilogue_.bias.load(work.batch(), work.row + row, 0)
                                 : 0.0F;
  }

  const Epilogue& epilogue_;
  const ConsumerWarp& warp_;
  Pipeline pipeline_;
};

}  // namespace ridgeline::gpu
