// The Hopper GEMM's launch parameters.
#pragma once

#include <cuda.h>

#include "core/epilogue.h"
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
  int first_up_box;  // Boxes from here on hold the up half of a gated product.
  Major major;
  BatchAxes batch_axes;
  bool resident;  // After one lap of the ring the stages already hold what they need.
};

struct GemmParams {
  CUtensorMap a_map;
  CUtensorMap b_map;
  CUtensorMap b_up_map;
  CUtensorMap out_map;
  CUtensorMap residual_map;
  DenseScheduler scheduler;
  SharedLayout layout;
  FastDivisor stages;
  OperandFeed a_feed;
  OperandFeed b_feed;
  bool tma_store;
  BatchAxes residual_batch_axes;
  Epilogue epilogue;
  Matrix out;
};

// The compiled kernel for a tile of kTiles and an operand type; null if there is none. One generated source
// file for each tile instantiates this.
template <int kTile>
const void* hopper_gemm_kernel(Dtype dtype);

}  // namespace ridgeline::gpu
