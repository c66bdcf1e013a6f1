// The Hopper GEMM's launch parameters.
#pragma once

#include <cuda.h>

#include "core/epilogue.h"
#include "core/operand.h"
#include "plan/gemm/hopper_config.h"

namespace ridgeline::gpu {

// Whether a tensor map has each batch axis. Where it has not, the axis is broadcast.
struct BatchAxes {
  bool outer;
  bool inner;
};

// How one operand's part of a stage is cut into TMA boxes, which the blocks that share it take in turn.
struct OperandFeed {
  int box_rows;
  int boxes;
  // Boxes from here on hold the up half of a gated product. The maps' outer batch axis then steps between the
  // halves, in order of address.
  int first_up_box;
  bool up_comes_first;
  Major major;
  BatchAxes batch_axes;
  bool has_whole_boxes;
  bool has_edge_box;
  bool streamed;  // Read once, so L2 should give it up before anything else.
  bool settled;   // Can be read while the previous kernel still runs.
  bool resident;  // After one lap of the ring the stages already hold what they need.
};

struct OperandMaps {
  CUtensorMap whole;
  CUtensorMap edge;  // For a K-major operand's last rows, which do not fill a box.
};

struct GemmParams {
  OperandMaps operand_maps[2];  // A, then B.
  CUtensorMap out_map;
  CUtensorMap residual_map;
  DenseScheduler scheduler;
  SharedLayout layout;
  FastDivisor stages;
  OperandFeed feeds[2];
  bool tma_store;
  bool plain_store;  // Through TMA, with no activation or residual.
  bool stores_runs;  // Plain, and out_map's boxes are runs of the tile's.
  BatchAxes residual_batch_axes;
  Epilogue epilogue;
  Matrix out;
};

// Where one operand's scales are.
struct ScaleFeed {
  Operand operand;
  FastDivisor block_rows;
  FastDivisor block_stages;
  int first_up_row;
  int entry_rows;       // Rows that share an entry of the ScaleLayout.
  int64_t copy_stride;  // From one of a lane's scales to the next, if they are copied.
};

struct ScaledGemmParams : GemmParams {
  ScaleLayout scale_layout;
  FastDivisor scale_chunks;
  ScaleFeed scale_feeds[2];
  // Each entry is one fp32 in memory, and a lane's are evenly spaced. Otherwise they are worked out one by
  // one.
  bool copies_scales;
};

// One operand's scales, as a swapped tile reads them: one for each run of values along K.
struct RunScales {
  const std::byte* data;
  BatchIndex batch_steps;  // All steps are in bytes.
  int block_row_step;
  int element_step;
  FastDivisor block_rows;
  FastDivisor block_runs;
  int last_run;
  int scale_bytes;
  // Shifted so far, and raised to at least this, a scale's bits are an fp32's.
  int shift;
  uint32_t least_bits;
  int packing;          // The log of how many of a row's scales one element holds.
  bool has_dense_rows;  // One after another, with no gaps.

  RL_HOST_DEVICE const std::byte* matrix(BatchIndex batch) const {
    return data + batch.outer * batch_steps.outer + batch.inner * batch_steps.inner;
  }
  RL_HOST_DEVICE int row_offset(int row) const { return block_rows.divide(row).quotient * block_row_step; }
  RL_HOST_DEVICE int run_offset(int run) const {
    const int block = block_runs.divide(run).quotient;
    return (block >> packing) * element_step + (block & ((1 << packing) - 1));
  }
};

struct SwappedGemmParams : GemmParams {
  RunScales scales[2];
  Matrix b_global_scale;
  // Which rows of the whole weight are B's, and the up projection's.
  int first_rows[2];
  int row_step;
  bool stores_pairs;  // Of neighbouring 16-bit columns, which are aligned.
};

// The compiled kernel for a tile of kTiles and a shape that it suits. One generated source file for each tile
// instantiates this.
template <int kTile>
const void* hopper_gemm_kernel(const HopperShape& shape);

}  // namespace ridgeline::gpu
