// The Hopper GEMM's compiled tiles. This table drives compilation, selection and the tests.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "core/arithmetic.h"

namespace ridgeline {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kProducerWarps = 3;  // For A, B and the bias.
inline constexpr int kBiasStages = 2;
inline constexpr int kMmaRows = 64;   // Rows of one wgmma.
inline constexpr int kWarpRows = 16;  // The share of those that one warp holds.
// One pipeline stage is this deep along K, in bytes: the span of the widest swizzle.
inline constexpr int kStageDepthBytes = 128;
// A result leaves through shared memory in pieces of kWarpRows x kPieceColumns 16-bit values.
inline constexpr int kPieceColumns = 64;
inline constexpr int kPieceBytes = kWarpRows * kPieceColumns * 2;

// Which axis of an operand is contiguous.
enum class Major : uint8_t { kK, kMn };

enum class Family : uint8_t { kDense };

constexpr std::string_view name_of(Family) { return "wgmma"; }

struct Tile {
  Family family = Family::kDense;
  int rows;
  int columns;
  int consumers;  // Warpgroups that multiply.
  // Consumers take whole tiles in turn, so that one's epilogue runs under the other's products. Otherwise
  // they divide each tile's rows.
  bool ping_pong = false;
  int store_slots = 2;  // Pieces that a warp can have on their way out.
  bool tf32 = false;    // Also compiled for TF32.

  constexpr int consumers_per_tile() const { return ping_pong ? 1 : consumers; }
  constexpr int consumer_rows() const { return rows / consumers_per_tile(); }
  constexpr int consumer_warps() const { return consumers * kWarpgroupSize / kWarpSize; }
  constexpr int accumulators() const { return consumer_rows() * columns / kWarpgroupSize; }

  // Large tiles need the producers' registers, which only a whole warpgroup can give away.
  constexpr bool moves_registers() const { return accumulators() > (consumers == 3 || ping_pong ? 64 : 96); }
  constexpr int threads() const {
    return consumers * kWarpgroupSize + (moves_registers() ? kWarpgroupSize : kProducerWarps * kWarpSize);
  }
  // Two blocks fit an SM's registers, so the next launch can set itself up while this one runs.
  constexpr bool light() const { return consumers == 1 && columns <= 80; }

  // A warp's pieces leave in rounds that fill its slots. Cooperating consumers with registers to spare keep
  // the last round until the next mainloop.
  constexpr int store_rounds() const {
    return ceil_div(consumer_rows() / kMmaRows * ceil_div(columns, kPieceColumns), store_slots);
  }
  constexpr bool holds_last_round() const { return !ping_pong && consumers < 3 && store_rounds() > 1; }

  // Width of the TMA boxes that store the result. Half a tile is whole boxes wherever a gate is allowed.
  constexpr int store_box_columns() const { return columns % 128 == 0 ? 64 : columns % 32 == 0 ? 32 : 16; }
  constexpr bool allows_gate() const { return columns % 64 == 0; }
  // An MN-major operand is loaded in slabs of 64 rows.
  constexpr bool allows_mn_major_b(bool gated) const { return columns % (gated ? 128 : 64) == 0; }
};

inline constexpr std::array kTiles = {
    Tile{.rows = 64, .columns = 16, .consumers = 1, .store_slots = 1},
    Tile{.rows = 64, .columns = 32, .consumers = 1, .store_slots = 1},
    Tile{.rows = 64, .columns = 48, .consumers = 1, .store_slots = 1},
    Tile{.rows = 64, .columns = 64, .consumers = 1, .store_slots = 1, .tf32 = true},
    Tile{.rows = 64, .columns = 80, .consumers = 1},
    Tile{.rows = 64, .columns = 96, .consumers = 1},
    Tile{.rows = 64, .columns = 128, .consumers = 1},
    Tile{.rows = 128, .columns = 48, .consumers = 2, .store_slots = 1},
    Tile{.rows = 128, .columns = 64, .consumers = 2, .store_slots = 1},
    Tile{.rows = 128, .columns = 80, .consumers = 2},
    Tile{.rows = 128, .columns = 96, .consumers = 2},
    Tile{.rows = 128, .columns = 112, .consumers = 2},
    Tile{.rows = 128, .columns = 128, .consumers = 2, .tf32 = true},
    Tile{.rows = 128, .columns = 144, .consumers = 2},
    Tile{.rows = 128, .columns = 160, .consumers = 2, .store_slots = 3},
    Tile{.rows = 128, .columns = 176, .consumers = 2},
    Tile{.rows = 128, .columns = 192, .consumers = 2, .store_slots = 3},
    Tile{.rows = 128, .columns = 256, .consumers = 2, .tf32 = true},
    Tile{.rows = 192, .columns = 128, .consumers = 3},
    Tile{.rows = 192, .columns = 160, .consumers = 3},
    Tile{.rows = 256, .columns = 144, .consumers = 2, .store_slots = 1},
    Tile{.rows = 256, .columns = 160, .consumers = 2, .store_slots = 1},
    Tile{.rows = 64, .columns = 128, .consumers = 2, .ping_pong = true},
    Tile{.rows = 64, .columns = 160, .consumers = 2, .ping_pong = true},
    Tile{.rows = 128, .columns = 128, .consumers = 2, .ping_pong = true, .store_slots = 4},
    Tile{.rows = 128, .columns = 160, .consumers = 2, .ping_pong = true},
};

inline constexpr int kTileCount = static_cast<int>(kTiles.size());

}  // namespace ridgeline
