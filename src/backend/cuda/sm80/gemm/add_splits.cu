// The portable GEMM's split-K reduction: it adds the partial sums in a fixed order, and applies the epilogue.
#include "backend/cuda/sm80/gemm/launch.h"
#include "backend/cuda/sm80/gemm/vector_writer.cuh"

namespace ridgeline::gpu::portable {
namespace {

constexpr int kThreads = 128;

struct SplitParams {
  GemmProblem problem;
  Matrix partial_sums;
  int splits;
  FastDivisor vectors_in_row;
};

RL_DEVICE void add_up(const SplitParams& params, int half, int row, int column, VectorValues& acc) {
#pragma unroll 4
  for (int split = 0; split < params.splits; ++split) {
    const auto part =
        PackedVector<Dtype::kFloat32>::at(params.partial_sums.address({split, half}, row, column));
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) acc[i] += part[i];
  }
}

__global__ void __launch_bounds__(kThreads) add_splits(const __grid_constant__ SplitParams params) {
  const GemmProblem& problem = params.problem;
  for (unsigned index = blockIdx.x * kThreads + threadIdx.x;; index += gridDim.x * kThreads) {
    const auto [row, vector] = params.vectors_in_row.divide(static_cast<int>(index));
    if (row >= problem.m) return;
    const int column = vector * kVectorValues;
    VectorWriter writer(problem, {{}, row, column, min(static_cast<int>(problem.n) - column, kVectorValues)});
    VectorValues values = {};
    VectorValues up = {};
    add_up(params, 0, row, column, values);
    if (problem.gated()) add_up(params, 1, row, column, up);
    writer.write(row, values, up);
  }
}

}  // namespace

void launch_add_splits(const Queue& queue, const GemmProblem& problem, const Matrix& partial_sums, int splits,
                       int sm_limit) {
  const auto vectors = static_cast<int>(ceil_div(problem.n, kVectorValues));
  const SplitParams params{problem, partial_sums, splits, FastDivisor(vectors)};
  launch(queue, reinterpret_cast<const void*>(&add_splits),
         {looping_grid(ceil_div(problem.m * vectors, kThreads), queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace ridgeline::gpu::portable
