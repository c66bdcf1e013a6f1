// What a tile of the Hopper GEMM is, and what follows from its sizes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string_view>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace ridgeline {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kProducerWarps = 3;  // For A, for B, and for the scales and the bias.
inline constexpr int kBiasStages = 2;
// A grouped tile has one more producer, which passes work items to the others through a ring.
inline constexpr int kWorkStages = 4;
inline constexpr int kWorkEntryBytes = 48;
inline constexpr int kMmaRows = 64;   // Rows of one wgmma.
inline constexpr int kWarpRows = 16;  // The share of those that one warp holds.
// One pipeline stage is this deep along K, in bytes: the span of the widest swizzle.
inline constexpr int kStageKBytes = 128;
inline constexpr int kChunkStages = 4;        // Scales arrive for this many stages at a time.
inline constexpr int kLongestScaleRun = 128;  // Of B's rows, that a tile takes to have one scale.
inline constexpr int kScalesAtOnce = kWarpSize / kChunkStages;  // For one stage, by one instruction.
// A result leaves through shared memory in pieces of kWarpRows x kSubtileColumns 16-bit values.
inline constexpr int kSubtileColumns = 64;
inline constexpr int kSubtileBytes = kWarpRows * kSubtileColumns * 2;

// Which axis of an operand is contiguous.
enum class Major : uint8_t { kK, kMn };

// A scaled tile multiplies each stage's sums by fp32 scales. A swapped one does too, and takes B through
// registers, as wgmma's first operand, so that it can be widened or transposed there.
enum class Family : uint8_t { kDense, kScaled, kSwapped };

// A grouped tile takes its rows from indices in device memory. A quantising one is also gated, and rounds its
// result to FP8 under one scale for each row.
enum class Role : uint8_t { kWhole, kGrouped, kQuantizing };

constexpr std::string_view name_of(Family family, Role role) {
  constexpr std::string_view kNames[][3] = {{"wgmma", "scaled", "swapped"},
                                            {"grouped wgmma", "grouped scaled", "grouped swapped"},
                                            {"", "quantizing scaled", ""}};
  return kNames[static_cast<size_t>(role)][static_cast<size_t>(family)];
}

// What a swapped tile finds in B. The first FP4 has a scale for every 32 values or more; kFp8 is multiplied
// as 16 bits.
enum class WeightForm : uint8_t { kNone, kFp4, kFp4By16, kFp8, kFp8Transposed };

inline constexpr int kFp8StageK = kStageKBytes;

RL_HOST_DEVICE constexpr bool is_fp4(WeightForm form) {
  return form == WeightForm::kFp4 || form == WeightForm::kFp4By16;
}

// In values. A stage holds kStageKBytes of each of B's rows.
RL_HOST_DEVICE constexpr int stage_k(Dtype dtype, WeightForm form) {
  if (form == WeightForm::kNone) return kStageKBytes / size_of(dtype);
  return (is_fp4(form) ? 2 : 1) * kFp8StageK;
}

// A swapped tile applies B's scales to runs of this many values.
RL_HOST_DEVICE constexpr int scale_block_k(WeightForm form) {
  if (!is_fp4(form)) return kFp8StageK;
  return form == WeightForm::kFp4 ? 32 : 16;
}

// Of the table in which a swapped tile's warp keeps its scales, padded to spread it over the banks.
inline constexpr int kScaleTablePitch = kWarpRows + 8;

// For how many of its stages such a warp has scales on their way. FP8's stages are the quicker.
RL_HOST_DEVICE constexpr int scale_lookahead(WeightForm form) { return is_fp4(form) ? 4 : 8; }

inline constexpr int kPairTableBytes = 256 * kWarpSize * 4;

struct Tile {
  Family family = Family::kDense;
  Role role = Role::kWhole;
  int rows;
  int columns;
  int consumers;  // Warpgroups that multiply.
  // Consumers take whole tiles in turn, so that one's epilogue runs under the other's products. Otherwise
  // they divide each tile's rows.
  bool ping_pong = false;
  int store_slots = 2;  // Pieces that a warp can have on their way out.
  // Also compiled for the family's rarer operands: TF32 beside 16 bits, or 16 bits beside FP8.
  bool all_types = false;

  constexpr bool scaled() const { return family == Family::kScaled; }
  constexpr bool swapped() const { return family == Family::kSwapped; }
  constexpr bool grouped() const { return role != Role::kWhole; }

  // A swapped tile's consumers each take 64 of B's rows. This many take the same ones, and every so many
  // stages.
  constexpr int ways() const { return swapped() ? consumers * kMmaRows / columns : 1; }

  constexpr int consumers_per_tile() const { return ping_pong ? 1 : consumers; }
  constexpr int consumer_rows() const { return rows / consumers_per_tile(); }
  constexpr int consumer_warps() const { return consumers * kWarpgroupSize / kWarpSize; }
  constexpr int accumulators() const { return consumer_rows() * columns / kWarpgroupSize; }

  // A scaled tile needs registers for a stage's partial sums too, so the widest takes two passes over each
  // stage. The narrow ones have room for two sets, and promote one while the other is made.
  constexpr int pass_columns() const { return columns > 192 ? columns / 2 : columns; }
  constexpr bool overlaps_promotion() const { return scaled() && consumers < 3 && accumulators() <= 64; }
  constexpr int partial_sums() const {
    return scaled() ? pass_columns() / (overlaps_promotion() ? 1 : 2) : 0;
  }
  // Its producers' instructions and copies then delay its consumers. A smaller one waits for L2 instead, and
  // loses by scales that do not pass through L1.
  constexpr bool copies_scale_units() const { return scaled() && rows * columns > 128 * 128; }
  // Aligned runs of this many columns, in either half of a gate too, can share one of B's scales.
  constexpr int scale_group() const {
    return std::gcd(allows_gate() ? columns / 2 : columns, kLongestScaleRun);
  }

  // Such a tile has none left for a scale for each column.
  constexpr bool short_of_registers() const { return grouped() && scaled() && consumers > 2; }

  // Large tiles need the producers' registers, which only a whole warpgroup can give away.
  constexpr bool moves_registers() const {
    if (swapped()) return consumers == 4 || rows == 64;
    return consumers > 1 && accumulators() + partial_sums() > (consumers == 3 || ping_pong ? 64 : 96);
  }
  constexpr int threads() const {
    const int producers = swapped() ? kProducerWarps - 1 : kProducerWarps;
    return consumers * kWarpgroupSize +
           (moves_registers() || grouped() ? kWarpgroupSize : producers * kWarpSize);
  }
  // Two blocks fit an SM's registers, so the next launch can set itself up while this one runs.
  constexpr bool light() const {
    if (grouped()) return false;
    return swapped() ? consumers == 2 && rows <= 16 : consumers == 1 && columns <= 80;
  }

  // A warp's pieces leave in rounds that fill its slots. Cooperating consumers with registers to spare keep
  // the last round until the next mainloop.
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
  // The copy engine queues only a few stores, and a warp that finds the queue full stalls. So a round's boxes
  // leave by one instruction for each row block, where they all make runs of this many columns. Otherwise 0.
  constexpr int store_run_columns() const {
    const int run = std::min(columns, store_slots * kSubtileColumns);
    if (run <= store_box_columns() || columns % run != 0) return 0;
    return store_slots % ceil_div(run, kSubtileColumns) == 0 ? run : 0;
  }
  // Few tiles are the reason to split K, and a large grouped one would rather be smaller.
  constexpr bool allows_split() const {
    return grouped() ? !swapped() && rows * columns <= 128 * 128 : !ping_pong;
  }
  // Halves of 96 columns would double a scaled tile's groups.
  constexpr bool allows_gate() const { return columns % 64 == 0 && !(scaled() && columns == 192); }
  // An MN-major operand is loaded in slabs of 64 rows.
  constexpr bool allows_mn_major_b(bool gated) const {
    if (swapped()) return columns % kStageKBytes == 0 && rows >= 16;
    return !scaled() && columns % (gated ? 128 : 64) == 0;
  }
};

// Whether a swapped tile widens FP4 through a table in shared memory. Only a low one has the room.
constexpr bool has_pair_table(const Tile& tile, Dtype dtype, WeightForm form) {
  return is_fp4(form) && !is_float8(dtype) && !tile.light() && tile.rows <= 16;
}

// Whether a swapped tile is compiled for A of this type and B of this form.
constexpr bool has_swapped_kernel(const Tile& tile, Dtype dtype, WeightForm form) {
  if (form == WeightForm::kFp8Transposed) return is_float8(dtype) && tile.allows_mn_major_b(false);
  // As the registers allow: FP4 under A's scales needs one more set of sums, and so does a second run.
  const int sets = 2 + (is_fp4(form) && is_float8(dtype) ? 1 : 0) + (form == WeightForm::kFp4By16 ? 1 : 0);
  if (sets * tile.rows / 2 > (tile.consumers == 4 ? 48 : 96)) return false;
  return is_fp4(form) || !is_float8(dtype);
}

}  // namespace ridgeline
