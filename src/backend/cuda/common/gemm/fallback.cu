#include "backend/cuda/common/gemm/fallback.h"

#include "backend/cuda/common/gemm/gap.cuh"
#include "backend/cuda/common/gemm/panels.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "core/arithmetic.h"

namespace ridgeline::gpu {
namespace {

using namespace panels;

// Where a panel is loaded from. In a gated GEMM's panel of B, odd rows come from `up`, so that a thread holds
// whole pairs.
struct PanelSource {
  const Operand& operand;
  const Operand* up;
  int64_t first_row;
  int64_t rows;                    // One past the last row.
  const Groups* groups = nullptr;  // Set for a grouped GEMM's panel of A.
  int64_t scale_shift = 0;
};

// Dequantises one value. It is not inlined, because it is long and is called in 32 places.
__device__ __noinline__ uint32_t real_bits(const Operand& operand, BatchIndex batch, int64_t row,
                                           int64_t column, int64_t scale_shift) {
  return same_bits<uint32_t>(operand.stored_value(batch, row, column) *
                             operand.scale(batch, row + scale_shift, column) * operand.global(batch, row));
}

// Plain values keep their stored bits until they are written to shared memory, so that nothing waits for the
// loads here.
template <bool kQuantized>
RL_DEVICE void fetch(const PanelSource& source, BatchIndex batch, int64_t first_k, int64_t k,
                     uint32_t (&bits)[kLoadsPerThread]) {
  const PanelShare share = share_of(source.operand.values);
  // Steps are even, so all of a thread's rows come from the same half.
  const int interleave = source.up != nullptr ? 2 : 1;
  const Operand& operand = share.row % interleave == 1 ? *source.up : source.operand;
  const Matrix& matrix = operand.values;
  const int64_t row = source.first_row + share.row / interleave;
  const int64_t own_k = first_k + share.k;
  const int row_step = share.row_step / interleave;
  const std::byte* address = matrix.address(batch, row, own_k);
  const int64_t step =
      (row_step * matrix.row_stride + share.k_step * matrix.column_stride) * size_of(matrix.dtype);
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i, address += step) {
    const bool inside = i * row_step < source.rows - row && i * share.k_step < k - own_k;
    bits[i] = 0;
    if (!inside) continue;
    const int64_t own_row = row + i * row_step;
    const int64_t source_row = source.groups != nullptr ? source.groups->source_of(own_row) : own_row;
    if constexpr (kQuantized) {
      bits[i] = real_bits(operand, batch, source_row, own_k + i * share.k_step, source.scale_shift);
    } else {
      bits[i] = load_bits(address + (source_row - own_row) * matrix.row_stride * size_of(matrix.dtype),
                          matrix.dtype);
    }
  }
}

RL_HOST_DEVICE int tile_columns(const GemmProblem& problem) { return problem.gated() ? kSide / 2 : kSide; }

RL_HOST_DEVICE int64_t tile_count(const GemmProblem& problem) {
  return ceil_div(problem.m, kSide) * ceil_div(problem.n, tile_columns(problem)) * problem.batch_count();
}

template <bool kQuantized>
RL_DEVICE void compute_tile(const GemmProblem& problem, BatchIndex batch, const PanelSource& a,
                            int64_t first_column) {
  __shared__ __align__(16) Panel a_panel;
  __shared__ __align__(16) Panel b_panel;
  const int own_row = static_cast<int>(threadIdx.x) / kThreadsPerSide * kPerThread;
  const int own_column = static_cast<int>(threadIdx.x) % kThreadsPerSide * kPerThread;
  const PanelSource b{problem.b, problem.gated() ? &problem.b_up : nullptr, first_column, problem.n};
  float acc[kPerThread][kPerThread] = {};
  uint32_t a_bits[kLoadsPerThread];
  uint32_t b_bits[kLoadsPerThread];
  fetch<kQuantized>(a, batch, 0, problem.k, a_bits);
  fetch<kQuantized>(b, batch, 0, problem.k, b_bits);
  for (int64_t first_k = 0; first_k < problem.k; first_k += kDepth) {
    __syncthreads();
    publish(share_of(a.operand.values), a_bits, kQuantized ? Dtype::kFloat32 : a.operand.values.dtype,
            a_panel);
    publish(share_of(b.operand.values), b_bits, kQuantized ? Dtype::kFloat32 : b.operand.values.dtype,
            b_panel);
    __syncthreads();
    fetch<kQuantized>(a, batch, first_k + kDepth, problem.k, a_bits);
    fetch<kQuantized>(b, batch, first_k + kDepth, problem.k, b_bits);
    multiply(a_panel, b_panel, own_row, own_column, acc);
  }

#pragma unroll
  for (int i = 0; i < kPerThread * kPerThread; ++i) {
    const int j = i % kPerThread;
    const int64_t row = a.first_row + own_row + i / kPerThread;
    const int64_t column = first_column + (problem.gated() ? (own_column + j) / 2 : own_column + j);
    if (row >= a.rows || column >= problem.n || (problem.gated() && j % 2 == 1)) continue;
    const float* own = acc[i / kPerThread];
    problem.out.store(batch, row, column, problem.epilogue.apply(batch, row, column, own[j], own[j | 1]));
  }
}

template <bool kQuantized>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    fallback_gemm(const __grid_constant__ GemmProblem problem) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t row_tiles = ceil_div(problem.m, kSide);
  const int64_t column_tiles = ceil_div(problem.n, tile_columns(problem));
  for (int64_t tile = blockIdx.x; tile < tile_count(problem); tile += gridDim.x) {
    compute_tile<kQuantized>(problem, problem.batch_sizes.at(tile / column_tiles / row_tiles),
                             {problem.a, nullptr, tile / column_tiles % row_tiles * kSide, problem.m},
                             tile % column_tiles * tile_columns(problem));
  }
}

// Every block walks all the groups, and the blocks take the tiles round robin.
template <bool kQuantized>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    grouped_fallback_gemm(const __grid_constant__ GemmProblem problem) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t column_tiles = ceil_div(problem.n, tile_columns(problem));
  int64_t tile = blockIdx.x;
  problem.groups.for_each_segment(problem.m, [&](const Segment& segment) {
    if (segment.group == Segment::kNoGroup) {
      return fill_gap(problem.out, problem.epilogue, segment.first_row, segment.end(), problem.n, false,
                      {blockIdx.x, gridDim.x}, {threadIdx.x, kThreads});
    }
    const int64_t tiles = ceil_div(segment.rows, kSide) * column_tiles;
    for (; tile < tiles; tile += gridDim.x) {
      compute_tile<kQuantized>(problem, {0, segment.group},
                               {problem.a, nullptr, segment.first_row + tile / column_tiles * kSide,
                                segment.end(), &problem.groups, segment.scale_shift},
                               tile % column_tiles * tile_columns(problem));
    }
    tile -= tiles;
  });
}

}  // namespace

void launch_fallback(const Queue& queue, const GemmProblem& problem, int sm_limit) {
  auto kernel = problem.quantized() ? &fallback_gemm<true> : &fallback_gemm<false>;
  int64_t blocks = tile_count(problem);
  if (problem.groups.present()) {
    kernel = problem.quantized() ? &grouped_fallback_gemm<true> : &grouped_fallback_gemm<false>;
    blocks = int64_t{kBlocksPerSm} * queue.gpu.sm_count;
  }
  launch(queue, reinterpret_cast<const void*>(kernel), {looping_grid(blocks, queue.gpu, sm_limit), kThreads},
         &problem);
}

}  // namespace ridgeline::gpu
