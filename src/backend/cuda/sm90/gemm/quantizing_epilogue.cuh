// The epilogue that quantises a tile's result to FP8 values and their scales, with the bytes that `quantize`
// would make of the fp32 result. A warp takes one scale block's columns at a time, so four lanes hold all
// that a scale depends on.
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
  RL_DEVICE QuantizingEpilogue(const ScaledGemmParams& params, const ConsumerWarp& warp,
                               ClusterPosition /*position*/, std::byte* shared)
      : params_(params), scales_(params.out_scales), warp_(warp), bias_(params, warp, shared) {}

  RL_DEVICE static void initialise_barriers(const GemmParams& /*params*/, int /*warp*/,
                                            std::byte* /*shared*/) {}
  RL_DEVICE static void prefetch_maps(const GemmParams& /*params*/) {}
  RL_DEVICE static int deferred_store_count() { return 0; }
  RL_DEVICE static void run_deferred_store(const WorkItem& /*work*/, int /*index*/) {}
  RL_DEVICE static void before_exit() {}
  RL_DEVICE void during_last_stage() { bias_.acquire(); }
  RL_DEVICE void skip() { bias_.skip(); }
  RL_DEVICE void sit_out() { bias_.sit_out(); }

  RL_DEVICE void after_mainloop(const WorkItem& work, typename Traits::Accumulators& acc) {
    if (warp_.row >= work.valid_rows || work.valid_columns <= 0) return bias_.release();
    bias_.apply(work, acc);
    bias_.release();
    // Addresses that were worked out before the mainloop would have to be spilled during it.
    const auto lane = static_cast<int>(ptx::keep(ptx::lane_index()));
    const bool gated = Traits::kGrouped || (Traits::kAllowsGate && params_.epilogue.activation.gated());
#pragma unroll
    for (int part = 0; part < (Traits::kGrouped ? 1 : 2); ++part) {
      const int row_block = part % Traits::kRowBlocks;
      const int first = part / Traits::kRowBlocks * kWidth;
      if (first >= work.valid_columns) break;
      const Place place{work.row + warp_.row + row_block * kMmaRows, work.column + first, lane,
                        work.valid_rows - warp_.row - row_block * kMmaRows};
      Values values;
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) values[i] = acc[row_block][first / 2 + i];
      activate(values);
      if constexpr (Traits::kAllowsGate) {
        if (gated && part == 0) apply_gate(acc[0], values);
      }
      __syncwarp();  // The previous part has left the slot.
#pragma unroll
      for (int half = 0; half < 2; ++half) round_row(place, values, half);
      __syncwarp();
      store(place);
    }
  }

 private:
  static constexpr int kWidth = kFp8StageK;
  static constexpr int kUnitBytes = sizeof(uint4);
  static_assert(Traits::kRowBlocks * Traits::kColumns == 2 * kWidth && kWarpRows * kWidth == kSubtileBytes);
  // In the order of wgmma's accumulators: [4j + 2h + c] is column 8j + 2 (lane % 4) + c of row lane / 4 + 8h.
  using Values = float[kWidth / 2];

  struct Place {
    int row;
    int column;
    int lane;
    int rows;  // How many rows are left from `row` on.
  };

  RL_DEVICE void activate(Values& values) const {
    const Activation& activation = params_.epilogue.activation;
    if constexpr (Traits::kGrouped) __builtin_assume(activation.gated());
    visit_activation<ptx::FastMath>(activation, [&](auto function) {
#pragma unroll
      for (float& value : values) value = function(value);
    });
  }

  RL_DEVICE void apply_gate(const typename Traits::BlockAccumulators& acc, Values& values) const {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i)
      values[i] *= gate_factor<ptx::FastMath>(acc[kWidth / 2 + i], params_.epilogue.activation);
  }

  // The swizzle keeps both the slot's writers and its readers off one another's banks.
  RL_DEVICE std::byte* unit_at(int row, int unit) const {
    return ptx::dynamic_shared_memory() + params_.layout.store_slots + warp_.index * kSubtileBytes +
           row * kWidth + (unit ^ (row % 8)) * kUnitBytes;
  }

  RL_DEVICE void round_row(const Place& place, const Values& values, int half) const {
    const int row = place.lane / 4 + 8 * half;
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i)
      amax = max(amax, magnitude_bits(values[i / 2 * 4 + 2 * half + i % 2]));
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      amax = max(amax, __shfl_xor_sync(0xffffffffU, amax, distance));
    const BlockScale block = ScaleRule{.largest = largest_value(Dtype::kFloat8E4m3)}.choose(amax, 1.0F);
    if (place.lane % 4 == 0 && row < place.rows)
      write_at(scales_.address({}, place.row + row, place.column / kWidth), block.scale);
    const auto stored = [&](int i) { return block.valid() ? values[i] * block.multiplier : 0.0F; };
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      write_at(
          unit_at(row, j / 2) + j % 2 * 8 + place.lane % 4 * 2,
          ptx::round_fp8_pair<Dtype::kFloat8E4m3>(stored(4 * j + 2 * half), stored(4 * j + 2 * half + 1)));
    }
  }

  RL_DEVICE void store(const Place& place) const {
    constexpr int kUnitsInRow = kWidth / kUnitBytes;
    const int unit = place.lane % kUnitsInRow;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpSize / kUnitsInRow) {
      if (const int row = first + place.lane / kUnitsInRow; row < place.rows) {
        write_at(params_.out.address({}, place.row + row, place.column + unit * kUnitBytes),
                 read_at<uint4>(unit_at(row, unit)));
      }
    }
  }

  const GemmParams& params_;
  const Matrix& scales_;
  const ConsumerWarp& warp_;
  TileBias<Traits> bias_;
};

}  // namespace ridgeline::gpu
