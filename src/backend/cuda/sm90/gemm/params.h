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

// How one operand's part of a stage is cut into TMA boxes. The blocks that share the operand load its boxes
// round robin.
struct TmaLoadParams {
  int box_rows;
  int boxes;
  // Boxes from this one on hold the up half of a gated weight. The maps' outer batch axis then steps between
  // the halves, in order of address.
  int first_up_box;
  bool up_comes_first;
  Major major;
  BatchAxes batch_axes;
  bool has_whole_boxes;
  bool has_edge_box;
  bool streamed;     // The operand is read once, so it is loaded evict-first.
  bool pdl_safe;     // The operand is safe to load before the PDL wait.
  bool resident;     // After one lap of the pipeline, the stages already hold the operand.
  bool has_windows;  // The maps are in im2col mode, and Im2colParams says where each row's window lies.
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
  bool plain_store;  // The result is stored through TMA, with no activation or residual.
  bool only_rounds;  // As plain_store, and with no bias, alpha or split-K either.
  bool wide_stores;  // As plain_store, and one TMA store sends several boxes of out_map.
  bool streams_out;  // The result cannot stay in L2, so it should not push the operands out.
  // A grouped tile's rows of A have source indices, through which their scales are gathered.
  bool has_sources;
  BatchAxes residual_batch_axes;
  bool gathers;  // A's values are gathered too. Otherwise an earlier kernel has copied them into order.
  bool stores_float_pairs;  // The result is fp32, in aligned vectors of eight, with no residual.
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
  FastDivisor stages_per_position;
  FastDivisor filter_size_w;
  FastDivisor frame_stages;
  int frame_stride;
  int frame_dilation;
  int per_matrix;
  int channels;  // The channels of one convolution group.
};

struct DenseGemmParams : GemmParams {
  Im2colParams windows;
};

// One operand's scales, as a tile copies them: in aligned 4-byte words, with one scale for each scale block
// along K. Smaller scales lie side by side in a word.
struct ScaleSource {
  const std::byte* data;
  BatchIndex batch_steps;  // All steps are in bytes.
  int block_row_step;
  int word_step;
  FastDivisor block_rows;
  FastDivisor blocks_per_scale;  // How many of the kernel's scale blocks one stored scale covers.
  int scale_bytes;
  int row_bytes;  // Counted as if the words were contiguous, like offset_of_block.

  RL_HOST_DEVICE const std::byte* row(BatchIndex batch, int index) const {
    return data + batch.outer * batch_steps.outer + batch.inner * batch_steps.inner +
           int64_t{block_rows.divide(index).quotient} * block_row_step;
  }
  RL_HOST_DEVICE int offset_of_block(int block) const {
    return blocks_per_scale.divide(block).quotient * scale_bytes;
  }
};

// Where one operand's scales are.
struct ScaleLoadParams {
  ScaleSource source;  // Its scale blocks along K are stages.
  int first_row;
  int first_up_row;
  int row_step;
  int entry_rows;  // Rows that share an entry of the ScaleLayout.
  int copy_step;   // From one of a lane's scales to the next, in bytes, if they are copied.
  Operand operand;
};

// Scales that cover all of K, and so are applied once, after the mainloop. They take one more chunk of the
// scale pipeline: a float for each of the tile's rows, and then for each column.
struct EndScales {
  bool present[2];  // A's are present only if B's are.
  bool copied;      // All are fp32, so cp.async can copy them.
  Dtype dtypes[2];
  ScaleSource sources[2];
  int first_row;
  int first_up_row;
  int row_step;
};

struct ScaledGemmParams : GemmParams {
  ScaleLayout scale_layout;
  FastDivisor scale_chunks;
  ScaleLoadParams scale_loads[2];
  // Each scale is one fp32 in memory, and a lane's are evenly spaced, so cp.async can copy them. Otherwise
  // they are converted one by one.
  bool copies_scales;
  // As copies_scales, and a row's scales of A for a whole chunk are an aligned unit of 16 bytes.
  bool copies_scale_units;
  EndScales end_scales;
  Matrix out_scales;
};

struct SwappedGemmParams : GemmParams {
  ScaleSource scales[2];
  WordLayout words;
  Matrix b_global_scale;
  int first_row;
  int first_up_row;
  int row_step;
  int short_stage;  // The stage in whose first half K ends, or -1.
  int short_stage_k;
  bool a_scales_at_end;  // They cover all of K, and come only with a work item's last stage.
  bool stores_pairs;     // Neighbouring 16-bit columns are aligned, and are stored together.

  // The row of the whole weight that gives this column of the result.
  RL_HOST_DEVICE int b_row(bool up, int column) const {
    return (up ? first_up_row : first_row) + column * row_step;
  }
};

inline constexpr int kMostMixedBlocks = 2 * kStageKBytes / kUpcastK;

// An integer weight's scales and zero points are contiguous along N, and MXFP4's scales along K.
struct MixedGemmParams : SwappedGemmParams {
  CUtensorMap scale_map;
  CUtensorMap zero_map;
  WeightScaleLayout weight_scales;
  BatchAxes scale_batch_axes;
  BatchAxes zero_batch_axes;
  Dtype scale_dtype;
  int group_shift;  // A group is kUpcastK << group_shift values along K.
  // For each block of kUpcastK values in a stage, the bytes from a thread's first entry to that of its row h.
  int scale_offsets[kMostMixedBlocks][2];
  int zero_offsets[kMostMixedBlocks][2];
  int scale_stage_bytes;  // What the boxes of scales and zero points bring to a stage.
  bool splits_halves;     // A gate's halves are not interleaved, and so take a box each.
  bool scales_pdl_safe;
  // The result and any residual have one 16-bit type, in aligned vectors of eight, and any bias is by
  // columns.
  bool stores_vectors;
};

struct GroupLoadParams {
  CUtensorMap row_maps[RowBoxes::kLevels];  // A's tensor maps, unless its rows are gathered.
  RowBoxes boxes;
  GroupedScheduler scheduler;
  FastDivisor source_repeats;
  int entry_bytes;  // Of an entry in the pipeline of work items.
  // Where a gather finds A. The sizes are in bytes.
  const std::byte* first_row;
  uint32_t pitch;
  int row_bytes;
};

template <class Base>
struct WithGroups : Base {
  GroupLoadParams grouped;
};

// Returns a tile's kernel for a shape that it suits. TileTag::kTile is a row of kTiles, and
// cmake/GenerateTiles.cmake instantiates this for each.
template <class TileTag>
const void* hopper_gemm_kernel(const GemmShape& shape);

}  // namespace ridgeline::gpu
