// The Hopper GEMM's launch parameters.
#pragma once

#include <cuda.h>

#include "backend/cuda/plan/gemm/grouped_scheduler.h"
#include "backend/cuda/plan/gemm/hopper_config.h"
#include "core/epilogue.h"
#include "core/operand.h"

namespace ridgeline::gpu {

// Whether a tensor map has each batch axis. Where it has not, the axis is broadcast.
struct BatchAxes {
  bool outer;
  bool inner;
};

// How one operand's part of a stage is cut into TMA boxes, which the blocks that share it take in turn.
struct TmaLoadParams {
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
  bool streamed;     // Read once, so L2 should give it up before anything else.
  bool pdl_safe;     // Can be read while the previous kernel still runs.
  bool resident;     // After one lap of the ring the stages already hold what they need.
  bool has_windows;  // Its maps are of images, and a Im2colParams says where its rows lie in them.
};

struct OperandMaps {
  CUtensorMap whole;
  CUtensorMap edge;  // For a K-major operand's last rows, which do not fill a box.
};

struct GemmParams {
  OperandMaps operand_maps[2];  // A, then B.
  CUtensorMap out_map;
  CUtensorMap residual_map;
  DenseScheduler scheduler;  // With groups, it only describes the cluster.
  SharedLayout layout;
  FastDivisor stages;
  TmaLoadParams loads[2];
  bool tma_store;
  bool plain_store;  // Through TMA, with no activation or residual.
  bool only_rounds;  // Plain, with no bias, factor or split of K either.
  bool stores_runs;  // Plain, and out_map's boxes are runs of the tile's.
  bool streams_out;  // The result cannot stay in L2, so it should not push the operands out.
  bool has_sources;  // For A's rows, in a grouped tile. Their scales are then gathered.
  BatchAxes residual_batch_axes;
  bool gathers;             // And so are their values, which otherwise have been copied into order.
  bool stores_float_pairs;  // The result is fp32, in aligned runs of eight, with no residual.
  Epilogue epilogue;
  Matrix out;
};

struct Im2colParams {
  struct Axis {
    FastDivisor outputs;
    int stride;
    int padding;
    int dilation;
  };
  Axis along_h;
  Axis along_w;
  FastDivisor stages_per_tap;
  FastDivisor filter_size_w;
  int per_matrix;
  int channels;  // From one group's to the next one's.
};

struct DenseGemmParams : GemmParams {
  Im2colParams windows;
};

// One operand's scales, as a tile copies them: in aligned 4-byte words, with one scale for each run
// of values along K. Smaller scales lie side by side in a word.
struct ScaleSource {
  const std::byte* data;
  BatchIndex batch_steps;  // All steps are in bytes.
  int block_row_step;
  int word_step;
  FastDivisor block_rows;
  FastDivisor block_runs;
  int scale_bytes;
  int row_bytes;  // As if the words were contiguous, like offset_of_run.

  RL_HOST_DEVICE const std::byte* row(BatchIndex batch, int index) const {
    return data + batch.outer * batch_steps.outer + batch.inner * batch_steps.inner +
           int64_t{block_rows.divide(index).quotient} * block_row_step;
  }
  RL_HOST_DEVICE int offset_of_run(int run) const { return block_runs.divide(run).quotient * scale_bytes; }
};

// Where one operand's scales are.
struct ScaleLoadParams {
  ScaleSource source;  // A run is a stage.
  int first_row;
  int first_up_row;
  int row_step;
  int entry_rows;  // Rows that share an entry of the ScaleLayout.
  int copy_step;   // From one of a lane's scales to the next, in bytes, if they are copied.
  Operand operand;
};

struct ScaledGemmParams : GemmParams {
  ScaleLayout scale_layout;
  FastDivisor scale_chunks;
  ScaleLoadParams scale_loads[2];
  // Each entry is one fp32 in memory, and a lane's are evenly spaced. Otherwise they are worked out one by
  // one.
  bool copies_scales;
  bool copies_scale_units;  // And a row's of A for a whole chunk are an aligned unit of 16 bytes.
};

struct SwappedGemmParams : GemmParams {
  ScaleSource scales[2];
  WordLayout words;
  Matrix b_global_scale;
  int first_row;
  int first_up_row;
  int row_step;
  int short_stage;  // The one in whose first half K ends, or -1.
  int short_depth;
  bool stores_pairs;  // Of neighbouring 16-bit columns, which are aligned.

  // Of the whole weight.
  RL_HOST_DEVICE int b_row(bool up, int column) const {
    return (up ? first_up_row : first_row) + column * row_step;
  }
};

struct GroupLoadParams {
  CUtensorMap row_maps[RowBoxes::kLevels];  // Of A, unless its rows are gathered.
  RowBoxes boxes;
  GroupedScheduler scheduler;
  FastDivisor source_repeats;
  int entry_bytes;  // In the ring of work items.
  // A, for a gather. All in bytes.
  const std::byte* first_row;
  uint32_t pitch;
  int row_bytes;
  Matrix out_scales;
};

template <class Base>
struct WithGroups : Base {
  GroupLoadParams grouped;
};

// The compiled kernel for a tile of kTiles and a shape that it suits. One generated source file for each tile
// instantiates this.
template <int kTile>
const void* hopper_gemm_kernel(const GemmShape& shape);

}  // namespace ridgeline::gpu
