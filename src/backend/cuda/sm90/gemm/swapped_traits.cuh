// A swapped tile's constants, and which of B's rows each consumer thread holds.
#pragma once

#include "backend/cuda/sm90/gemm/traits.cuh"

namespace ridgeline::gpu {

template <class TileTag, Dtype kInputType, WeightForm kWeightForm>
struct SwappedTraits : BlockTraits<TileTag> {
  static constexpr Dtype kDtype = kInputType;
  static constexpr WeightForm kForm = kWeightForm;
  static constexpr bool kFp4 = is_fp4(kForm);
  static constexpr bool kScalesA = is_float8(kDtype);
  static constexpr bool kMulticasts = TileTag::kTile.multicasts() && !kScalesA;
  static constexpr bool kHasPairTable = has_pair_table(TileTag::kTile, kDtype, kForm);
  static constexpr int kWays = TileTag::kTile.ways();
  static constexpr int kStrips = TileTag::kTile.columns / kWarpRows;
  static constexpr int kWarpsPerTile = kStrips;
  static constexpr int kConsumerRows = 0;  // Every consumer multiplies all of A's rows.

  static constexpr int kStageK = stage_k(TileTag::kTile, kDtype, kForm);
  // A's scales in a stage, ordered by scale block.
  static constexpr int kAScales = TileTag::kTile.rows * kStageK / kFp8StageK;
  static constexpr int kBRowBytes = b_row_bytes(TileTag::kTile, kDtype, kForm);
  static constexpr int kBStageK = kForm == WeightForm::kPlain ? kStageK : kBRowBytes;
  static constexpr int kAAtoms = kStageK * size_of(kDtype) / kStageKBytes;
  static constexpr int kMnMajorRows = kStageKBytes;
  static constexpr int kScaleBlockK = scale_block_k(kForm);

  // The accumulators hold the transposed tile: acc[4j + 2h + c] is A's row 8j + 2 (lane % 4) + c against the
  // thread's row h of B.
  using Accumulators = float[TileTag::kTile.rows / 2];
};

// A strip is the 16 rows of B that one warp multiplies. Thread 4g + t holds two of them, h = 0 and 1: with a
// gate, a row of the gate and the same row of the up projection.
template <class Traits>
struct Strip {
  int index;
  int way;
  bool gated;

  RL_DEVICE Strip(unsigned warp, const Epilogue& epilogue)
      : index(warp % Traits::kStrips),
        way(warp / Traits::kStrips),
        gated(!kPairs && epilogue.activation.gated()) {}

  // ldmatrix transposes 16-bit elements, which are neighbouring rows.
  static constexpr bool kPairs = Traits::kForm == WeightForm::kFp8Transposed;

  // The result's column, within the tile, for row h of thread 4g + t.
  RL_DEVICE int column(int g, int h) const {
    if (kPairs) return kWarpRows * index + 2 * g + h;
    return gated ? 8 * index + g : kWarpRows * index + 8 * h + g;
  }
  RL_DEVICE bool is_up(int h) const { return gated && h == 1; }
  RL_DEVICE int stage_row(int g, int h) const { return column(g, h) + (is_up(h) ? Traits::kColumns / 2 : 0); }
};

}  // namespace ridgeline::gpu
