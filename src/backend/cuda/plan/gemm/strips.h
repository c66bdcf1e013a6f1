// The plan of a kernel that streams strips of a weight against a few rows of input, as in decoding.
//
// Its grid has at most one block for each SM. A block with few weights takes half of the SM's shared memory,
// so the next such kernel fits beside it, and loads its first weights while this one ends. A block with many
// takes all of it, and keeps more loads in flight.
#pragma once

#include <optional>

#include "backend/cuda/plan/gpu.h"
#include "backend/plan.h"
#include "core/arithmetic.h"
#include "core/matrix.h"

namespace ridgeline {

inline constexpr int kRowsInStrip = 8;
inline constexpr int kStripWarps = 8;
inline constexpr int kMostStripInputs = 8;  // The rows of input that one strip is multiplied by.
inline constexpr int kStripChunkK = 256;    // A warp loads a strip in chunks of this K.
inline constexpr int kStripChunkBytes = 2 * kRowsInStrip * kStripChunkK;

// A unit is eight neighbouring results of each row. It takes several strips under a gate, or with several
// experts.
struct StripWork {
  int64_t units;
  int strips_in_unit;
  int64_t k;
  int inputs;  // The rows of input in shared memory.
  int inputs_at_once;
};

struct StripPlan {
  int units = 0;
  int block_units = 0;
  int k = 0;
  int inputs = 0;
  int inputs_at_once = 0;
  FastDivisor chunks;     // Of one strip.
  bool fills_sm = false;  // Whether a block takes all of an SM's shared memory.
  int stages = 0;         // Of each warp. They are at the start of shared memory.
  // Offsets in shared memory.
  int input_rows = 0;
  int partial_sums = 0;
  int squares = 0;
  int barriers = 0;
  int shared_bytes = 0;

  // The padding spreads neighbouring rows over the banks.
  RL_HOST_DEVICE int input_pitch() const { return 2 * k + 64; }
  int blocks() const { return ceil_div(units, block_units); }
};

// Whether a matrix has rows of `k` 16-bit values of this dtype, in whole aligned vectors.
bool suits_strips(const Matrix& matrix, Dtype dtype, int64_t rows, int64_t k);

// Empty if the work does not fit, or the options forbid it.
std::optional<StripPlan> plan_strips(const StripWork& work, const Gpu& gpu, const Options& options);

}  // namespace ridgeline
