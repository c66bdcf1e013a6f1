#include "backend/cuda/common/gemm/gather_rows.h"

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/plan/gemm/tile.h"

namespace ridgeline::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kInFlight = 4;
constexpr int kWarpBytes = kWarpSize * sizeof(uint4);
constexpr int kChunkBytes = kInFlight * kWarpBytes;

struct GatherParams {
  Groups groups;
  Matrix source;
  Matrix destination;
  int64_t rows;
  int64_t row_bytes;

  RL_HOST_DEVICE int64_t blocks_in_chunk() const { return ceil_div(rows, kWarps); }
  RL_HOST_DEVICE int64_t blocks() const { return blocks_in_chunk() * ceil_div(row_bytes, kChunkBytes); }
};

// A warp copies a chunk of one row. Blocks go down the rows first, so that a source row that several groups
// take is still in L2.
__global__ void __launch_bounds__(kThreads) gather_rows(const __grid_constant__ GatherParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Groups& groups = params.groups;
  for (int64_t block = blockIdx.x; block < params.blocks(); block += gridDim.x) {
    const int64_t chunk = block / params.blocks_in_chunk();
    const int64_t row = (block - chunk * params.blocks_in_chunk()) * kWarps + threadIdx.x / kWarpSize;
    const int64_t source_row = groups.source_of(smaller(row, params.rows - 1));
    // Rows in no group have no source.
    if (row >= groups.indices[groups.count]) continue;
    const int64_t first = chunk * kChunkBytes + ptx::lane_index() * int64_t{sizeof(uint4)};
    const std::byte* source = params.source.address({}, source_row, 0) + first;
    std::byte* destination = params.destination.address({}, row, 0) + first;
    uint4 units[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpBytes < params.row_bytes) units[i] = read_at<uint4>(source + i * kWarpBytes);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpBytes < params.row_bytes) write_at(destination + i * kWarpBytes, units[i]);
    }
  }
}

}  // namespace

void launch_gather_rows(const Queue& queue, const GemmProblem& problem, const Matrix& copy, int sm_limit) {
  const GatherParams params{problem.groups, problem.a.values, copy, problem.m,
                            problem.k * size_of(copy.dtype)};
  launch(queue, reinterpret_cast<const void*>(&gather_rows),
         {looping_grid(params.blocks(), queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
