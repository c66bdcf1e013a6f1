// The kernel that sets every element of an array to one value, with 16-byte stores.
#include <algorithm>

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/common/runtime/registry.h"
#include "core/arithmetic.h"
#include "problem/fill/problem.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorBytes = sizeof(uint4);
constexpr int kVectorsPerThread = 2;

// Fills the `index`th aligned vector that overlaps [begin, end), or as much of it as lies inside.
RL_DEVICE void fill_vector(std::byte* begin, std::byte* end, int64_t index, uint32_t word) {
  std::byte* vector = begin - reinterpret_cast<uintptr_t>(begin) % kVectorBytes + index * kVectorBytes;
  if (vector >= begin && vector + kVectorBytes <= end) {
    *reinterpret_cast<uint4*>(vector) = {word, word, word, word};
    return;
  }
#pragma unroll 1
  for (int offset = 0; offset < kVectorBytes; offset += 2) {
    if (vector + offset >= begin && vector + offset < end) {
      write_at(vector + offset, static_cast<uint16_t>(word >> (offset % 4 * 8)));
    }
  }
}

struct DenseFill {
  std::byte* begin;
  std::byte* end;
  int64_t vector_count;
  uint32_t word;

  RL_DEVICE void fill(int64_t vector) const { fill_vector(begin, end, vector, word); }
};

struct StridedFill {
  FillProblem problem;
  int64_t vectors_per_row;
  int64_t vector_count;
  uint32_t word;

  RL_DEVICE void fill(int64_t vector) const {
    std::byte* begin = problem.row_address(vector / vectors_per_row);
    fill_vector(begin, begin + problem.row_length * size_of(problem.dtype), vector % vectors_per_row, word);
  }
};

template <class Fill>
__global__ void __launch_bounds__(kThreads) fill_vectors(const __grid_constant__ Fill fill) {
  constexpr int kPerBlock = kThreads * kVectorsPerThread;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t first = int64_t{blockIdx.x} * kPerBlock; first < fill.vector_count;
       first += int64_t{gridDim.x} * kPerBlock) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (const int64_t vector = first + i * kThreads + threadIdx.x; vector < fill.vector_count)
        fill.fill(vector);
    }
  }
}

template <class Fill>
void launch_vectors(const Queue& queue, const Fill& fill, int sm_limit) {
  const int64_t blocks = ceil_div(fill.vector_count, kThreads * kVectorsPerThread);
  launch(queue, reinterpret_cast<const void*>(&fill_vectors<Fill>),
         {looping_grid(blocks, queue.gpu, sm_limit), kThreads}, &fill);
}

void launch_fill(const Queue& queue, const FillProblem& problem, int sm_limit) {
  const int element_bytes = size_of(problem.dtype);
  const uint32_t word = element_bytes == 2 ? problem.bits * 0x10001U : problem.bits;
  const int64_t row_bytes = problem.row_length * element_bytes;
  // At worst, a contiguous row of elements starts in the last element of a vector.
  const int64_t vectors = ceil_div(row_bytes + kVectorBytes - element_bytes, kVectorBytes);
  if (problem.rank == 0) {
    launch_vectors(queue, DenseFill{problem.data, problem.data + row_bytes, vectors, word}, sm_limit);
  } else {
    launch_vectors(queue, StridedFill{problem, vectors, vectors * problem.row_count(), word}, sm_limit);
  }
}

const Registration kFillKernel(simple_kernel<FillProblem, launch_fill>("fill"));

}  // namespace
}  // namespace ridgeline::gpu
