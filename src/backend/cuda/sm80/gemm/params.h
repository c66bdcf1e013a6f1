// The portable product's launch parameters.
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
  FastDivisor tap_bytes;  // Of K, with the padding that follows a tap's channels.
};

struct ScaleBlocks {
  FastDivisor rows;
  FastDivisor runs;
};

struct GemmParams {
  GemmProblem problem;
  DenseScheduler dense;
  GroupedScheduler grouped;
  WindowParams windows;
  int run_shift;  // A run of one scale has 2^run_shift values.
  ScaleBlocks scale_blocks[2];
  Matrix partial_sums;  // Present if K is split.
};

// What chooses among a tile's kernels.
enum class LoadKind : uint8_t { kRows, kWindows, kTransposedB, kFp8B, kFp4B, kCount };

// One generated source file for each of kPortableTiles instantiates this.
template <int kTile>
const void* gemm_kernel(Dtype dtype, LoadKind load_kind);

}  // namespace ridgeline::gpu::portable
