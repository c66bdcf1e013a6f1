#include "backend/cuda/common/gemm/repack.h"

#include <array>
#include <cstdlib>

#include "backend/cuda/common/gemm/transpose.h"
#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorBytes = sizeof(uint4);

// Both matrices are transposed if need be, so that the destination's columns are contiguous. Its rows are
// padded to whole vectors.
struct RepackParams {
  Matrix source;
  Matrix destination;
  int64_t rows;
  int64_t columns;
  int64_t vectors_per_row;
  int64_t batch_inner;
  int64_t vector_count;
  bool rows_fastest;  // Neighbouring threads follow the source's fast axis.
};

template <class Element>
__global__ void __launch_bounds__(kThreads) repack(const __grid_constant__ RepackParams params) {
  constexpr int kPerVector = kVectorBytes / sizeof(Element);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t fast_size = params.rows_fastest ? params.rows : params.vectors_per_row;
  const int64_t slow_size = params.rows_fastest ? params.vectors_per_row : params.rows;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < params.vector_count;
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t fast = index % fast_size;
    const int64_t slow = index / fast_size % slow_size;
    const int64_t matrix = index / fast_size / slow_size;
    const BatchIndex batch{matrix / params.batch_inner, matrix % params.batch_inner};
    const int64_t row = params.rows_fastest ? fast : slow;
    const int64_t column = (params.rows_fastest ? slow : fast) * kPerVector;

    const auto* source = reinterpret_cast<const Element*>(params.source.address(batch, row, column));
    struct alignas(kVectorBytes) Vector {
      Element elements[kPerVector];
    } vector;
#pragma unroll
    for (int i = 0; i < kPerVector; ++i) {
      vector.elements[i] = column + i < params.columns ? source[i * params.source.column_stride] : Element{0};
    }
    *reinterpret_cast<Vector*>(params.destination.address(batch, row, column)) = vector;
  }
}

}  // namespace

void launch_repack(const Queue& queue, const Matrix& source, const Repacked& copy, int64_t rows, int64_t k,
                   int sm_limit) {
  if (transposes_in_vectors(source, rows)) return launch_transpose(queue, source, copy, rows, k, sm_limit);
  const bool transposes = copy.major == Major::kMn;
  RepackParams params{};
  params.source = transposes ? source.transposed() : source;
  params.destination = transposes ? copy.matrix.transposed() : copy.matrix;
  params.rows = transposes ? k : rows;
  params.columns = transposes ? rows : k;
  params.vectors_per_row = ceil_div(params.columns * size_of(source.dtype), kVectorBytes);
  params.batch_inner = copy.batch_sizes.inner;
  params.vector_count =
      params.rows * params.vectors_per_row * copy.batch_sizes.outer * copy.batch_sizes.inner;
  params.rows_fastest = params.source.row_stride != 0 &&
                        std::abs(params.source.row_stride) < std::abs(params.source.column_stride);

  const auto kernel =
      std::array{&repack<uint8_t>, &repack<uint16_t>, &repack<uint32_t>}[size_of(source.dtype) / 2];
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(ceil_div(params.vector_count, kThreads), queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu
