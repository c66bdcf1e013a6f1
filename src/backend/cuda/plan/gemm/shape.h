// The description of a GEMM that tile selection works from.
#pragma once

#include <numeric>

#include "backend/cuda/plan/gemm/tile.h"
#include "core/dtype.h"

namespace ridgeline {

inline constexpr int kLineBytes = 128;

constexpr uint8_t pitch_alignment(int64_t pitch, Dtype dtype) {
  return static_cast<uint8_t>(std::gcd(pitch * size_of(dtype), int64_t{kLineBytes}));
}

// How a grouped tile loads A's rows.
enum class RowSource : uint8_t {
  kInOrder,
  kGathered,  // Through indices.
  kCopied,    // An earlier kernel copies the rows into order, and only their scales are gathered.
};

// Everything about a GEMM that the choice of configuration depends on. With groups, `m` and `batch_inner` are
// only a guess: the rows of a group, and how many groups have any.
struct GemmShape {
  int m = 0;
  int n = 0;
  int k = 0;
  int batch_outer = 1;
  int batch_inner = 1;
  int sm_limit = 0;
  int a_repeats = 1;
  int fitted_rows = 0;             // With WeightForm::kPlain, the height that the tile is given.
  Dtype dtype = Dtype::kBfloat16;  // kFloat32 multiplies as TF32.
  // The type of a result that TMA stores. It differs from `dtype` only if that is FP8.
  Dtype store_type = Dtype::kBfloat16;
  Family family = Family::kDense;
  Role role = Role::kWhole;
  RowSource rows = RowSource::kInOrder;
  WeightForm weight_form = WeightForm::kNone;
  // The largest power of two, up to the default, such that each aligned range of so many of B's rows has one
  // scale.
  uint8_t b_rows_per_scale = kMaxRowsPerScale;
  uint8_t b_scale_words = 0;  // The most 4-byte words that a row's scales for one swapped stage can touch.
  // A scaled tile applies scales that cover all of K once, after its mainloop: B's, and then perhaps A's too.
  bool column_scales_at_end = false;
  bool row_scales_at_end = false;
  // In a mixed tile, a scale covers kUpcastK << b_group_shift values along K, and has b_scale_bytes.
  uint8_t b_group_shift = 0;
  uint8_t b_scale_bytes = 0;
  bool b_has_zeros = false;
  bool a_scales_by_block = false;  // A's scales change along K.
  Major a_major = Major::kK;
  Major b_major = Major::kK;
  // The largest power of two, up to a cache line, that divides each matrix's pitch in bytes.
  uint8_t a_alignment = kLineBytes;
  uint8_t b_alignment = kLineBytes;
  uint8_t out_alignment = kLineBytes;
  bool fast_accum = false;  // The caller allows it, and both operands' scales are applied at the end.
  bool quantizes = false;
  bool gated = false;
  bool heavy_epilogue = false;  // An activation with an exponential, or a result that TMA cannot store.
  bool residual = false;
  bool batch_invariant = false;

  bool scaled() const { return family == Family::kScaled; }
  bool swapped() const { return family >= Family::kSwapped; }
  bool mixed() const { return family == Family::kMixed; }
  bool fitted() const { return weight_form == WeightForm::kPlain; }
  int rows_of(const Tile& tile) const { return fitted() ? fitted_rows : tile.rows; }
  bool grouped() const { return role != Role::kWhole; }
  // Only a mixed tile's stages depend on the tile.
  int k_stages(const Tile& tile = {}) const { return ceil_div(k, stage_k(tile, dtype, weight_form)); }
  // A's part of a stage is this many swizzle atoms, each kStageKBytes along K.
  int a_atoms(const Tile& tile) const {
    return stage_k(tile, dtype, weight_form) * size_of(dtype) / kStageKBytes;
  }
  double b_bytes() const { return 1.0 * n * k * kStageKBytes / stage_k(dtype, weight_form); }
  bool operator==(const GemmShape&) const = default;
};

}  // namespace ridgeline
