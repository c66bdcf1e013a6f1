// The epilogue that quantises a gated tile's result to FP8 values and their scales, with the bytes that
// `quantize` would make of the fp32 result. The tile is one scale block wide, so four lanes hold all that a
// scale depends on.
#pragma once

#include "backend/cuda/common/ptx/fp8.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/gemm/subtiles.cuh"
#include "backend/cuda/sm90/gemm/tile_bias.cuh"
#include "core/scale_rule.h"

namespace ridgeline::gpu {

template <class Traits>
class QuantizingEpilogue {
 public:
  template <class Params>
  RL_DEVICE QuantizingEpilogue(const Params& params, const ConsumerWarp& warp, ClusterPosition /*position*/,
                               std::byte* shared)
      : params_(params),
        scales_(params.grouped.out_scales),
        warp_(warp),
        bias_(params, warp, shared),
        slot_(shared + params.layout.store_slots + warp.index * kSubtileBytes) {}

  RL_DEVICE static void initialise_barriers(const GemmParams& /*params*/, int /*warp*/,
                                            std::byte* /*shared*/) {}
  RL_DEVICE static void prefetch_maps(const GemmParams& /*params*/) {}
  RL_DEVICE static int deferred_store_count() { return 0; }
  RL_DEVICE static void run_deferred_store(const WorkItem& /*work*/, int /*index*/) {}
  RL_DEVICE static void before_exit() {}
  RL_DEVICE void during_last_stage() { bias_.acquire(); }
  RL_DEVICE void sit_out() { bias_.sit_out(); }

  RL_DEVICE void after_mainloop(const WorkItem& work, typename Traits::Accumulators& acc) {
    if (warp_.row >= work.valid_rows) return bias_.release();
    bias_.apply(work, acc);
    bias_.release();
    Values values;
    activate(acc[0], values);
    __syncwarp();  // The previous tile has left the slot.
#pragma unroll
    for (int half = 0; half < 2; ++half) round_row(work, values, half);
    __syncwarp();
    store(work);
  }

 private:
  static constexpr int kWidth = Traits::kColumns / 2;
  static constexpr int kUnitBytes = sizeof(uint4);
  static_assert(kWidth == kFp8StageK && Traits::kRowBlocks == 1 && kWarpRows * kWidth == kSubtileBytes);
  // In the order of wgmma's accumulators: [4j + 2h + c] is column 8j + 2 (lane % 4) + c of row lane / 4 + 8h.
  using Values = float[kWidth / 2];

  RL_DEVICE void activate(const typename Traits::BlockAccumulators& acc, Values& values) const {
    const Activation& activation = params_.epilogue.activation;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) values[i] = acc[i];
    // Only the gated kinds can come here.
    __builtin_assume(activation.gated());
    visit_activation<ptx::FastMath>(activation, [&](auto function) {
#pragma unroll
      for (float& value : values) value = function(value);
    });
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i)
      values[i] *= gate_factor<ptx::FastMath>(acc[kWidth / 2 + i], activation);
  }

  // The swizzle keeps both the slot's writers and its readers off one another's banks.
  RL_DEVICE std::byte* unit_at(int row, int unit) const {
    return slot_ + row * kWidth + (unit ^ (row % 8)) * kUnitBytes;
  }

  RL_DEVICE void round_row(const WorkItem& work, const Values& values, int half) const {
    const int row = warp_.lane / 4 + 8 * half;
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i)
      amax = max(amax, magnitude_bits(values[i / 2 * 4 + 2 * half + i % 2]));
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      amax = max(amax, __shfl_xor_sync(0xffffffffU, amax, distance));
    const BlockScale block = ScaleRule{.largest = largest_value(Dtype::kFloat8E4m3)}.choose(amax, 1.0F);
    if (warp_.lane % 4 == 0 && warp_.row + row < work.valid_rows)
      write_at(scales_.address({}, work.row + warp_.row + row, work.column / kWidth), block.scale);
    const auto stored = [&](int i) { return block.valid() ? values[i] * block.multiplier : 0.0F; };
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      write_at(
          unit_at(row, j / 2) + j % 2 * 8 + warp_.lane % 4 * 2,
          ptx::round_fp8_pair<Dtype::kFloat8E4m3>(stored(4 * j + 2 * half), stored(4 * j + 2 * half + 1)));
    }
  }

  RL_DEVICE void store(const WorkItem& work) const {
    constexpr int kUnitsInRow = kWidth / kUnitBytes;
    const int unit = warp_.lane % kUnitsInRow;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpSize / kUnitsInRow) {
      if (const int row = first + warp_.lane / kUnitsInRow; warp_.row + row < work.valid_rows) {
        write_at(params_.out.address({}, work.row + warp_.row + row, work.column + unit * kUnitBytes),
                 read_at<uint4>(unit_at(row, unit)));
      }
    }
  }

  const GemmParams& params_;
  const Matrix& scales_;
  const ConsumerWarp& warp_;
  TileBias<Traits> bias_;
  std::byte* slot_;
};

}  // namespace ridgeline::gpu
