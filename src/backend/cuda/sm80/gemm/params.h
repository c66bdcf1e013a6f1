// The portable GEMM's launch parameters.
#pragma once

#include "backend/cuda/plan/gemm/grouped_scheduler.h"
#include "problem/conv/problem.h"
#include "problem/gemm/problem.h"

namespace ridgeline::gpu::portable {

struct WindowParams {
  Windows windows;
  FastDivisor outputs_h;
  FastDivisor outputs_w;
  FastDivisor filter_size_w;
  FastDivisor filter_size_h;
  FastDivisor position_bytes;  // The bytes of K for one filter position: its channels and their padding.
};

struct ScaleBlocks {
  FastDivisor rows;
  FastDivisor along_k;
};

struct GemmParams {
  GemmProblem problem;
  DenseScheduler dense;
  GroupedScheduler grouped;
  WindowParams windows;
  int block_shift;  // A scale block has 2^block_shift values along K.
  ScaleBlocks scale_blocks[2];
  Matrix partial_sums;  // Present if K is split.
};

// How the operands are loaded. A tile has one kernel for each kind.
enum class LoadKind : uint8_t { kRows, kWindows, kTransposedB, kFp8B, kFp4B, kInt8B, kInt4B };

// Returns one of a tile's kernels. TileTag::kTile is a row of kPortableTiles, and cmake/GenerateTiles.cmake
// instantiates this for each.
template <class TileTag>
const void* gemm_kernel(Dtype dtype, LoadKind load_kind);

}  // namespace ridgeline::gpu::portable
