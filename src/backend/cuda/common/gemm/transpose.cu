#include "backend/cuda/common/gemm/transpose.h"

#include "backend/cuda/common/ptx/execution.cuh"
#include "core/arithmetic.h"

namespace ridgeline::gpu {
namespace {

// A thread transposes 8 rows by 16 along K in its registers. A warp's loads and stores then cover 64
// contiguous bytes, and a thread block's cover whole cache lines.
constexpr int kThreadRows = sizeof(uint2);
constexpr int kThreadK = sizeof(uint4);
constexpr int kPatchSide = 128;
constexpr int kThreads = kPatchSide * kPatchSide / (kThreadRows * kThreadK);

struct TransposeParams {
  Matrix source;
  Matrix destination;
  int64_t rows;
  int64_t k;
  FastDivisor batch_inner;
  FastDivisor row_patches;
  FastDivisor k_patches;
  unsigned patch_count;
};

RL_DEVICE void transpose_bytes(uint32_t w0, uint32_t w1, uint32_t w2, uint32_t w3, uint32_t* transposed) {
  const uint32_t low[] = {__byte_perm(w0, w1, 0x5140), __byte_perm(w2, w3, 0x5140)};
  const uint32_t high[] = {__byte_perm(w0, w1, 0x7362), __byte_perm(w2, w3, 0x7362)};
  transposed[0] = __byte_perm(low[0], low[1], 0x5410);
  transposed[1] = __byte_perm(low[0], low[1], 0x7632);
  transposed[2] = __byte_perm(high[0], high[1], 0x5410);
  transposed[3] = __byte_perm(high[0], high[1], 0x7632);
}

__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ TransposeParams params) {
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const int own_row = (warp % 2 * 8 + ptx::lane_index() % 8) * kThreadRows;
  const int own_k = (warp / 2 * 4 + ptx::lane_index() / 8) * kThreadK;
  for (unsigned patch = blockIdx.x; patch < params.patch_count; patch += gridDim.x) {
    const auto [rest, row_patch] = params.row_patches.divide(static_cast<int>(patch));
    const auto [matrix, k_patch] = params.k_patches.divide(rest);
    const auto [outer, inner] = params.batch_inner.divide(matrix);
    const BatchIndex batch{outer, inner};
    const int64_t row = int64_t{row_patch} * kPatchSide + own_row;
    const int64_t first_k = int64_t{k_patch} * kPatchSide + own_k;
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (row >= params.rows || first_k >= params.k) continue;

    const std::byte* source = params.source.address(batch, row, first_k);
    uint2 columns[kThreadK];
#pragma unroll
    for (int i = 0; i < kThreadK; ++i, source += params.source.column_stride)
      columns[i] = first_k + i < params.k ? read_at<uint2>(source) : uint2{};
    uint32_t words[kThreadK / 4][kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadK; i += 4) {
      transpose_bytes(columns[i].x, columns[i + 1].x, columns[i + 2].x, columns[i + 3].x, &words[i / 4][0]);
      transpose_bytes(columns[i].y, columns[i + 1].y, columns[i + 2].y, columns[i + 3].y, &words[i / 4][4]);
    }
    std::byte* destination = params.destination.address(batch, row, first_k);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i, destination += params.destination.row_stride)
      write_at(destination, uint4{words[0][i], words[1][i], words[2][i], words[3][i]});
  }
}

}  // namespace

bool transposes_in_vectors(const Matrix& source, int64_t rows) {
  const int64_t offsets = reinterpret_cast<intptr_t>(source.data) | rows | source.column_stride |
                          source.batch_strides.outer | source.batch_strides.inner;
  return size_of(source.dtype) == 1 && source.row_stride == 1 && offsets % kThreadRows == 0;
}

void launch_transpose(const Queue& queue, const Matrix& source, const Repacked& copy, int64_t rows, int64_t k,
                      int sm_limit) {
  const auto row_patches = static_cast<int>(ceil_div(rows, kPatchSide));
  const auto k_patches = static_cast<int>(ceil_div(k, kPatchSide));
  const int64_t patches = copy.batch_sizes.outer * copy.batch_sizes.inner * row_patches * k_patches;
  const TransposeParams params{source,
                               copy.matrix,
                               rows,
                               k,
                               FastDivisor(static_cast<int>(copy.batch_sizes.inner)),
                               FastDivisor(row_patches),
                               FastDivisor(k_patches),
                               static_cast<unsigned>(patches)};
  launch(queue, reinterpret_cast<const void*>(&transpose),
         {looping_grid(params.patch_count, queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
