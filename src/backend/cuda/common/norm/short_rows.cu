// Layer and RMS norms of 16-bit rows that fit in a warp or a part of one, with no residual or FP8 result.
// They are bound by instructions and not by memory, so as much as possible is fixed at compile time or
// computed before the PDL wait.
#include "backend/cuda/common/norm/short_rows.h"

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/packed_vector.cuh"
#include "core/arithmetic.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;

struct ShortRowParams {
  RowNormProblem problem;
  int64_t rows;
  float columns;
  float inverse_columns;
};

template <Dtype kDtype, int kTeam, int kVectors, bool kActivates>
__global__ void __launch_bounds__(kThreads) norm_short_rows(const __grid_constant__ ShortRowParams params) {
  using Packed = PackedVector<kDtype>;
  constexpr int kStep = kTeam * Packed::kBytes;
  const RowNormProblem& problem = params.problem;
  const int own_byte = static_cast<int>(threadIdx.x % kTeam) * Packed::kBytes;
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * (kThreads / kTeam); first < params.rows;
       first += int64_t{gridDim.x} * (kThreads / kTeam)) {
    const int64_t index = first + threadIdx.x / kTeam;
    const auto [batch, row] = problem.place_of(index);
    const auto own_in = [&](const Matrix& matrix) {
      const int64_t offset = batch.outer * matrix.batch_strides.outer +
                             batch.inner * matrix.batch_strides.inner + row * matrix.row_stride;
      return const_cast<std::byte*>(ptx::opaque_copy(matrix.data + 2 * offset + own_byte));
    };
    const std::byte* x = own_in(problem.x);
    std::byte* out = own_in(problem.out);
    const std::byte* weight = own_in(problem.weight);
    const std::byte* bias = own_in(problem.bias);
    const int bytes = index < params.rows ? 2 * static_cast<int>(problem.columns) - own_byte : 0;
    ptx::wait_for_previous_kernel();

    Packed vectors[kVectors];
    Packed weights[kVectors];
    Packed biases[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = Packed::at(x + i * kStep, i * kStep < bytes);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      weights[i] = Packed::at(weight + i * kStep, i * kStep < bytes);
      biases[i] = Packed::at(bias + i * kStep, i * kStep < bytes && problem.bias.present());
    }
    VectorValues values[kVectors];
    float sum[1] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float of_vector = 0;
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) of_vector += values[i][j] = vectors[i][j];
      sum[0] += of_vector;
    }
    Team::add_among_lanes(sum, kTeam);
    // A constant row's sum is exact, and this correction makes its mean exact too.
    const float rough = sum[0] * params.inverse_columns;
    const float mean = problem.statistic == RowStatistic::kVariance
                           ? fmaf(fmaf(-rough, params.columns, sum[0]), params.inverse_columns, rough)
                           : 0.0F;
    float squares[1] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float of_vector = 0;
#pragma unroll
      for (float& value : values[i]) {
        value -= mean;
        of_vector = fmaf(value, value, of_vector);
      }
      if (i * kStep < bytes) squares[0] += of_vector;
    }
    Team::add_among_lanes(squares, kTeam);
    // If the next kernel were triggered any sooner, its first instructions would delay this one's.
    ptx::allow_next_kernel();
    const float factor = rsqrtf(problem.with_epsilon(squares[0] * params.inverse_columns));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j)
        values[i][j] = fmaf(values[i][j] * factor, problem.with_offset(weights[i][j]), biases[i][j]);
      if constexpr (kActivates) activate(problem.activation, values[i]);
      if (i * kStep < bytes) Packed::rounded(values[i]).store(out + i * kStep);
    }
  }
}

template <Dtype kDtype, int kTeam>
auto kernel_for(const RowNormProblem& problem) {
  const bool is_short = problem.columns <= 3 * kTeam * kVectorValues;
  if (problem.activation.kind != ActivationKind::kNone)
    return is_short ? &norm_short_rows<kDtype, kTeam, 3, true>
                    : &norm_short_rows<kDtype, kTeam, kHeldVectors, true>;
  return is_short ? &norm_short_rows<kDtype, kTeam, 3, false>
                  : &norm_short_rows<kDtype, kTeam, kHeldVectors, false>;
}

template <Dtype kDtype>
auto kernel_for(const RowNormProblem& problem, int team) {
  if (team == 4) return kernel_for<kDtype, 4>(problem);
  if (team == 8) return kernel_for<kDtype, 8>(problem);
  return team == 16 ? kernel_for<kDtype, 16>(problem) : kernel_for<kDtype, 32>(problem);
}

}  // namespace

void launch_short_rows(const Queue& queue, const RowNormProblem& problem, const GpuRowNormPlan& plan) {
  const auto columns = static_cast<float>(problem.columns);
  const ShortRowParams params{problem, problem.all_rows(), columns, 1 / columns};
  const auto kernel = problem.x.dtype == Dtype::kFloat16 ? kernel_for<Dtype::kFloat16>(problem, plan.team)
                                                         : kernel_for<Dtype::kBfloat16>(problem, plan.team);
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(ceil_div(params.rows, kThreads / plan.team), queue.gpu, plan.sm_limit), kThreads},
         &params);
}

}  // namespace ridgeline::gpu
