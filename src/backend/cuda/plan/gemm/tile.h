// A tile of the Hopper GEMM, and the constants that follow from its sizes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace ridgeline {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kProducerWarps = 3;  // One for A, one for B, and one for the scales and the bias.
inline constexpr int kBiasStages = 2;
// A grouped tile has one more producer warp, which passes work items to the others through a pipeline.
inline constexpr int kWorkStages = 4;
inline constexpr int kWorkEntryBytes = 48;
inline constexpr int kMmaRows = 64;   // Rows of one wgmma.
inline constexpr int kWarpRows = 16;  // The rows of a wgmma that one warp holds.
// The bytes of K in one pipeline stage, which is the span of the widest swizzle.
inline constexpr int kStageKBytes = 128;
inline constexpr int kChunkStages = 4;        // Scales arrive for this many stages at a time.
inline constexpr int kMaxRowsPerScale = 128;  // The most rows of B that a tile treats as sharing one scale.
// The scales of one stage that a warp copies with one instruction.
inline constexpr int kScalesAtOnce = kWarpSize / kChunkStages;
// A result leaves through shared memory in epilogue subtiles of kWarpRows x kSubtileColumns 16-bit values.
inline constexpr int kSubtileColumns = 64;
inline constexpr int kSubtileBytes = kWarpRows * kSubtileColumns * 2;

// Which axis of an operand is contiguous.
enum class Major : uint8_t { kK, kMn };

// A scaled tile multiplies each stage's accumulators by fp32 scales. A swapped tile does too, and takes B
// through registers, as wgmma's first operand, so that it can be upcast or transposed there. A mixed
// tile (for a mixed-input GEMM) is a swapped one whose scales come with each stage, and are applied to the
// weights before they are multiplied. It needs no second set of accumulators, so it can have many more rows.
enum class Family : uint8_t { kDense, kScaled, kSwapped, kMixed };

// A grouped tile takes its rows from indices in device memory.
enum class Role : uint8_t { kWhole, kGrouped };

// The format of B in a swapped tile. kFp4 has a scale for every 32 values or more, and kFp4By16 for every 16.
// kFp8 is upcast to 16 bits, and kPlain has A's 16-bit type.
enum class WeightForm : uint8_t { kNone, kFp4, kFp4By16, kFp8, kFp8Transposed, kInt4, kInt8, kPlain };

// With plain weights, the tallest mixed tile can be fitted to any of these heights.
inline constexpr int kFittedRowStep = 8;
inline constexpr int kLeastFittedRows = 72;
inline constexpr int kMostFittedRows = 256;

inline constexpr int kFp8StageK = kStageKBytes;

RL_HOST_DEVICE constexpr bool is_fp4(WeightForm form) {
  return form == WeightForm::kFp4 || form == WeightForm::kFp4By16;
}

RL_HOST_DEVICE constexpr int weight_bits(WeightForm form) {
  if (form == WeightForm::kPlain) return 16;
  return is_fp4(form) || form == WeightForm::kInt4 ? 4 : 8;
}

// The values along K in a stage, which holds kStageKBytes of each of B's rows.
RL_HOST_DEVICE constexpr int stage_k(Dtype dtype, WeightForm form) {
  if (form == WeightForm::kNone) return kStageKBytes / size_of(dtype);
  return 8 * kStageKBytes / weight_bits(form);
}

// The length along K of the scale blocks to which a swapped tile applies B's scales.
RL_HOST_DEVICE constexpr int scale_block_k(WeightForm form) {
  if (!is_fp4(form)) return kFp8StageK;
  return form == WeightForm::kFp4 ? 32 : 16;
}

// The pitch of the table in which a swapped tile's warp keeps its scales, padded to avoid bank conflicts.
inline constexpr int kScaleTablePitch = kWarpRows + 8;

// How many stages ahead a swapped tile's warp loads its scales. FP8's stages take less time than FP4's.
RL_HOST_DEVICE constexpr int scale_lookahead(WeightForm form) { return is_fp4(form) ? 4 : 8; }

inline constexpr int kPairTableBytes = 256 * kWarpSize * 4;

// Weights are upcast in blocks of this many values along K, which is also a mixed tile's shortest scale
// block.
inline constexpr int kUpcastK = 32;
// A mixed tile loads this many of each row's MXFP4 scales with a stage, which is the least that TMA moves.
inline constexpr int kFp4ScaleRun = 16;
// A tall mixed tile's warps each transpose their results through a buffer of this size.
inline constexpr int kTransposeBytes = 1024;

struct Tile {
  Family family = Family::kDense;
  Role role = Role::kWhole;
  int rows;
  int columns;
  int consumers;  // Warpgroups that multiply.
  // Consumers take whole tiles alternately, so that one's epilogue runs under the other's mainloop. Otherwise
  // they cooperate, dividing each tile's rows.
  bool ping_pong = false;
  int store_slots = 2;  // Epilogue subtiles that a warp can have in flight.
  // The tile is also compiled for its family's rarer operands: TF32 beside 16 bits, 16 bits beside FP8, or
  // 8-bit integers beside 4-bit weights.
  bool all_types = false;
  int stage_k = 0;  // In a mixed tile, the values along K in a stage of 4-bit weights and a 16-bit A.

  // These two are for scaled tiles. The first rounds the result to FP8, under a scale for every 128 columns
  // of a row. The second leaves the whole sum to the tensor cores, and applies all scales at the end.
  bool quantizes = false;
  bool fast_accum = false;

  constexpr bool scaled() const { return family == Family::kScaled; }
  constexpr bool promotes() const { return scaled() && !fast_accum; }
  constexpr bool swapped() const { return family >= Family::kSwapped; }
  constexpr bool mixed() const { return family == Family::kMixed; }
  // A tall mixed tile writes its results straight from its accumulators, and so has one consumer for each row
  // of B.
  constexpr bool tall() const { return mixed() && rows >= 64; }
  constexpr bool multicasts() const { return !swapped() || (mixed() && rows >= 128 && !grouped()); }
  constexpr bool grouped() const { return role != Role::kWhole; }

  // A swapped tile's consumers each take 64 of B's rows. This many consumers share the same rows, and take
  // the stages round robin.
  constexpr int ways() const { return swapped() ? consumers * kMmaRows / columns : 1; }

  constexpr int consumers_per_tile() const { return ping_pong ? 1 : consumers; }
  constexpr int consumer_rows() const { return rows / consumers_per_tile(); }
  constexpr int consumer_warps() const { return consumers * kWarpgroupSize / kWarpSize; }
  constexpr int accumulators() const { return consumer_rows() * columns / kWarpgroupSize; }

  // A scaled tile also needs registers for one stage's partial accumulators, so the widest takes two passes
  // over each stage. The narrow ones have room for two sets, and promote one while wgmma fills the other.
  constexpr int pass_columns() const { return columns > 192 ? columns / 2 : columns; }
  constexpr bool overlaps_promotion() const { return promotes() && consumers < 3 && accumulators() <= 64; }
  constexpr int partial_sums() const {
    return promotes() ? pass_columns() / (overlaps_promotion() ? 1 : 2) : 0;
  }
  // Whether the tile copies four scales at a time, in 16 bytes. In a large tile the producers' instructions
  // and copies delay the consumers. A smaller one waits for L2 instead, and is slowed by scales that bypass
  // L1.
  constexpr bool copies_scale_units() const { return promotes() && rows * columns > 128 * 128; }
  // Aligned ranges of this many columns, in either half of a gate too, can share one of B's scales.
  constexpr int scale_group() const {
    return std::gcd(allows_gate() ? columns / 2 : columns, kMaxRowsPerScale);
  }

  // Whether the tile has no registers left for a scale for each column.
  constexpr bool short_of_registers() const {
    return grouped() && scaled() && (consumers > 2 || columns == 192);
  }

  // Large tiles need the producers' registers, which only a whole warpgroup can give away (setmaxnreg).
  constexpr bool moves_registers() const {
    if (swapped()) return consumers == 4 || rows >= (mixed() ? 128 : 64);
    return consumers > 1 && accumulators() + partial_sums() > (consumers == 3 || ping_pong ? 64 : 96);
  }
  constexpr int threads() const {
    const int producers = family == Family::kSwapped ? kProducerWarps - 1 : kProducerWarps;
    return consumers * kWarpgroupSize +
           (moves_registers() || grouped() ? kWarpgroupSize : producers * kWarpSize);
  }
  // Whether two blocks fit an SM's registers, so that the next launch can run its prologue beside this one
  // (PDL).
  constexpr bool light() const {
    if (grouped()) return false;
    return swapped() ? consumers == 2 && rows <= 16 : consumers == 1 && columns <= 80;
  }

  // A warp stores its epilogue subtiles in rounds that fill its slots. Cooperating consumers with registers
  // to spare defer the last round until the next mainloop.
  constexpr int store_rounds() const {
    return ceil_div(consumer_rows() / kMmaRows * ceil_div(columns, kSubtileColumns), store_slots);
  }
  constexpr bool holds_last_round() const {
    return family == Family::kDense && !ping_pong && consumers < 3 && store_rounds() > 1;
  }

  // Width of the TMA boxes that store the result. Half a tile is whole boxes wherever a gate is allowed.
  constexpr int store_box_columns() const {
    return std::gcd(allows_gate() ? columns / 2 : columns, kSubtileColumns);
  }
  // TMA queues only a few stores, and a warp that finds the queue full stalls. So one wide store sends all
  // the boxes that a round has in one row block. This is its width, or 0 if the rounds do not all have the
  // same.
  constexpr int wide_store_columns() const {
    const int width = std::min(columns, store_slots * kSubtileColumns);
    if (width <= store_box_columns() || columns % width != 0) return 0;
    return store_slots % ceil_div(width, kSubtileColumns) == 0 ? width : 0;
  }
  // Split-K is for GEMMs with few tiles, and a grouped GEMM does better to take a smaller tile than to split
  // a large one.
  constexpr bool allows_split() const {
    if (quantizes || fast_accum) return false;
    return grouped() ? !swapped() && rows * columns <= 128 * 128 : !ping_pong;
  }
  // Halves of 96 columns would double a scaled tile's groups.
  constexpr bool allows_gate() const {
    return columns % (quantizes ? 2 * kFp8StageK : 64) == 0 && !(scaled() && columns == 192);
  }
  // An MN-major operand is loaded in swizzle atoms of 64 rows.
  constexpr bool allows_mn_major_b(bool gated) const {
    if (swapped()) return columns % kStageKBytes == 0 && rows >= 16;
    return !scaled() && columns % (gated ? 128 : 64) == 0;
  }
};

inline std::string kind_of(const Tile& tile) {
  constexpr const char* kFamilies[] = {"wgmma", "scaled", "swapped", "mixed"};
  return std::string(tile.quantizes ? "quantizing " : "") + (tile.grouped() ? "grouped " : "") +
         (tile.fast_accum ? "fast-accum" : kFamilies[static_cast<size_t>(tile.family)]);
}

// Whether a swapped tile upcasts FP4 through a lookup table. Only a tile of up to 16 rows has the shared
// memory for it.
constexpr bool has_pair_table(const Tile& tile, Dtype dtype, WeightForm form) {
  return !tile.mixed() && is_fp4(form) && !is_float8(dtype) && !tile.light() && tile.rows <= 16;
}

// The values along K in a stage of this tile.
RL_HOST_DEVICE constexpr int stage_k(const Tile& tile, Dtype dtype, WeightForm form) {
  if (tile.family != Family::kMixed) return stage_k(dtype, form);
  return is_float8(dtype) ? kFp8StageK : smaller(tile.stage_k, stage_k(dtype, form));
}

// The bytes that a stage holds of each of B's rows.
RL_HOST_DEVICE constexpr int b_row_bytes(const Tile& tile, Dtype dtype, WeightForm form) {
  return tile.family == Family::kMixed ? stage_k(tile, dtype, form) * weight_bits(form) / 8 : kStageKBytes;
}

// Whether a mixed tile is compiled for A of this type and B of this form. MXFP4's scales exceed fp16's range,
// and FP8 needs a second set of accumulators.
constexpr bool has_mixed_kernel(const Tile& tile, Dtype dtype, WeightForm form) {
  if (form == WeightForm::kInt8) return !is_float8(dtype) && tile.all_types;
  if (form == WeightForm::kPlain) return !is_float8(dtype) && tile.rows == kMostFittedRows;
  if (is_float8(dtype) && (!tile.tall() || tile.consumers > 2)) return false;
  return form == WeightForm::kInt4 || (form == WeightForm::kFp4 && dtype != Dtype::kFloat16);
}

// Whether a swapped tile is compiled for A of this type and B of this form.
constexpr bool has_swapped_kernel(const Tile& tile, Dtype dtype, WeightForm form) {
  if (tile.mixed()) return has_mixed_kernel(tile, dtype, form);
  if (form >= WeightForm::kInt4) return false;
  if (form == WeightForm::kFp8Transposed) return is_float8(dtype) && tile.allows_mn_major_b(false);
  // The accumulators must fit in registers. FP4 under A's scales needs one more set of them, and so do scale
  // blocks of 16.
  const int sets = 2 + (is_fp4(form) && is_float8(dtype) ? 1 : 0) + (form == WeightForm::kFp4By16 ? 1 : 0);
  if (sets * tile.rows / 2 > (tile.consumers == 4 ? 48 : 96)) return false;
  return is_fp4(form) || !is_float8(dtype);
}

}  // namespace ridgeline
