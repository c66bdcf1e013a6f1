// The portable product's launch parameters.
#pragma once

#include "plan/conv/problem.h"
#include "plan/gemm/grouped_scheduler.h"
#include "plan/gemm/problem.h"

namespace ridgeline::gpu::portable {

struct WindowParams {
  Windows windows;
  FastDivisor outputs_down;
  FastDivisor outputs_across;
  FastDivisor taps_across;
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
enum class Feed : uint8_t { kRows, kWindows, kTransposedB, kFp8B, kFp4B, kCount };

// One generated source file for each of kPortableTiles instantiates this.
template <int kTile>
const void* gemm_kernel(Dtype dtype, Feed feed);

}  // namespace ridgeline::gpu::portable
