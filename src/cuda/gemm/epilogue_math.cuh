// The arithmetic of core/epilogue.h up to the activation, in place on a warp's accumulators. Every choice is
// a branch around an unrolled loop, never inside one.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/traits.cuh"
#include "cuda/ptx/execution.cuh"
#include "cuda/ptx/math.cuh"

namespace ridgeline::gpu {

template <class Traits>
class EpilogueMath {
 public:
  using BlockSums = typename Traits::BlockSums;

  RL_DEVICE EpilogueMath(const GemmParams& params, const ConsumerWarp& warp, std::byte* shared)
      : epilogue_(params.epilogue),
        warp_(warp),
        column_bias_(reinterpret_cast<float*>(shared + params.layout.bias) + warp.consumer * kColumns) {}

  RL_DEVICE bool gated() const { return Traits::kAllowsGate && epilogue_.activation.gated(); }

  // Before the mainloop. Nothing looks at the loaded bits until it ends, which hides their latency.
  RL_DEVICE void request_bias(const WorkItem& work) {
    if (!has_column_bias()) return;
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      const int slot = bias_slot(i);
      const bool up = gated() && slot >= kColumns / 2;
      const int column = up ? slot - kColumns / 2 : slot;
      const std::byte* address = epilogue_.bias.address(work.batch(), 0, work.column + column);
      if (up) address += epilogue_.bias_up.data - epilogue_.bias.data;
      bias_bits_[i] = column < work.valid_columns ? load_bits(address, epilogue_.bias.dtype) : 0;
    }
  }

  // After the mainloop, by the whole warpgroup.
  RL_DEVICE void share_bias() {
    if (!has_column_bias()) return;
    ptx::named_barrier_sync(kFirstBiasBarrier + warp_.consumer, kWarpgroupSize);
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      if (bias_slot(i) < kColumns) {
        column_bias_[bias_slot(i)] = epilogue_.bias_scale * widen(bias_bits_[i], epilogue_.bias.dtype);
      }
    }
    ptx::named_barrier_sync(kFirstBiasBarrier + warp_.consumer, kWarpgroupSize);
  }

  // alpha * sum + bias, for the row block whose first row in the tile is `row`.
  RL_DEVICE void scale_and_add_bias(const WorkItem& work, int row, BlockSums& sums) const {
    if (epilogue_.alpha != 1.0F) {
#pragma unroll
      for (float& sum : sums) sum *= epilogue_.alpha;
    }
    if (has_column_bias()) {
      const auto* pairs = reinterpret_cast<const float2*>(column_bias_) + warp_.lane % 4;
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 2) {
        const float2 pair = pairs[i / 4 * 4];
        sums[i] += pair.x;
        sums[i + 1] += pair.y;
      }
    } else if (epilogue_.bias.present()) {
      const float upper = row_bias(work, row + warp_.lane / 4);
      const float lower = row_bias(work, row + warp_.lane / 4 + 8);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) sums[i] += i % 4 < 2 ? upper : lower;
    }
  }

  // For one piece of the result's columns. A gate's results replace it, in the left half of the tile.
  template <int kFirstColumn>
  RL_DEVICE void activate(BlockSums& sums) const {
    constexpr int kFirst = kFirstColumn / 2;
    if (epilogue_.activation.kind == ActivationKind::kNone) return;
    if (!gated()) {
      visit_plain_activation<ptx::FastMath>(epilogue_.activation, [&](auto function) {
#pragma unroll
        for (int i = kFirst; i < kFirst + kPieceColumns / 2; ++i) {
          if (i < kColumns / 2) sums[i] = function(sums[i], 0.0F);
        }
      });
    } else if constexpr (Traits::kAllowsGate && kFirstColumn < kColumns / 2) {
      visit_gated_activation<ptx::FastMath>(epilogue_.activation, [&](auto function) {
#pragma unroll
        for (int i = kFirst; i < kFirst + kPieceColumns / 2; ++i) {
          if (i < kColumns / 4) sums[i] = function(sums[i], sums[i + kColumns / 4]);
        }
      });
    }
  }

 private:
  static constexpr int kColumns = Traits::kColumns;
  static constexpr int kBiasPerThread = ceil_div(kColumns, kWarpgroupSize);

  RL_DEVICE bool has_column_bias() const {
    return epilogue_.bias.present() && epilogue_.bias.row_stride == 0;
  }
  RL_DEVICE static int bias_slot(int i) {
    return i * kWarpgroupSize + static_cast<int>(threadIdx.x % kWarpgroupSize);
  }

  RL_DEVICE float row_bias(const WorkItem& work, int row) const {
    return row < work.valid_rows ? epilogue_.bias_scale * epilogue_.bias.load(work.batch(), work.row + row, 0)
                                 : 0.0F;
  }

  const Epilogue& epilogue_;
  const ConsumerWarp& warp_;
  float* column_bias_;
  uint32_t bias_bits_[kBiasPerThread] = {};
};

}  // namespace ridgeline::gpu
