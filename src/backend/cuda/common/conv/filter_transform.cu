// The filter transform of the Winograd convolution. A thread takes a vector of channels in one filter column.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/packed_vector.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/plan/conv/hopper_winograd.h"

namespace ridgeline::gpu {
namespace {

using namespace paired;

constexpr int kThreads = 256;
constexpr int kAtomVectors = kAtomChannels / kVectorValues;

struct TransformParams {
  TransformProblem problem;
  int64_t row_vectors;  // The number of vectors in one Winograd point of one filter.
  int64_t vectors;
  FastDivisor frame_atoms;
  bool whole_vectors;
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads)
    transform_filters(const __grid_constant__ TransformParams params) {
  using Packed = PackedVector<kDtype>;
  const TransformProblem& problem = params.problem;
  Matrix weight = problem.weight;
  weight.dtype = kDtype;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < params.vectors;
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t row = index / params.row_vectors;
    const int64_t stage = index % params.row_vectors / kAtomVectors;
    const auto in_group = static_cast<int>(row % kInterleavedFilters);
    const int64_t filter = row - in_group + interleaved_filter(in_group);
    const auto [frame, atom] = params.frame_atoms.divide(static_cast<int>(stage / kTaps));
    const int64_t channel = int64_t{atom} * kAtomChannels + index % kAtomVectors * kVectorValues;
    const int length = filter < problem.filters
                           ? static_cast<int>(smaller<int64_t>(kVectorValues, problem.channels - channel))
                           : 0;
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    Packed lines[kTaps];
    if (params.whole_vectors) {
#pragma unroll
      for (int along_h = 0; along_h < kTaps; ++along_h)
        lines[along_h] =
            Packed::at(weight.address({filter, frame * kTaps + along_h}, stage % kTaps, channel), length > 0);
    } else {
#pragma unroll
      for (int along_h = 0; along_h < kTaps; ++along_h) {
        VectorValues values;
        load_vector(weight, {{filter, frame * kTaps + along_h}, stage % kTaps, channel, length}, values);
        lines[along_h] = Packed::rounded(values);
      }
    }
    // Scaling by a quarter, unlike a half, cannot overflow. The convolution kernel makes up the factor of
    // two.
    VectorValues even;
    VectorValues odd;
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      const float outer = fmaf(0.25F, lines[0][i], 0.25F * lines[2][i]);
      even[i] = fmaf(0.25F, lines[1][i], outer);
      odd[i] = fmaf(-0.25F, lines[1][i], outer);
    }
    const int64_t phase_vectors = kPhasePoints * params.row_vectors;
    Packed* first = reinterpret_cast<Packed*>(problem.transformed) + row * kPhases * phase_vectors +
                    stage * kPhasePoints * kAtomVectors + index % kAtomVectors;
    first[0] = Packed::rounded(even);
    first[kAtomVectors] = Packed::rounded(odd);
    first[phase_vectors] = lines[0];
    first[phase_vectors + kAtomVectors] = lines[2];
  }
}

}  // namespace

void launch_filter_transform(const Queue& queue, const TransformProblem& problem, int sm_limit) {
  const Dtype dtype = problem.weight.dtype;
  const Dims shape = transformed_shape(problem.filters, problem.channels, problem.frames);
  const int64_t row_vectors = shape[1] / (int64_t{kPhases} * kPhasePoints * kVectorValues);
  const TransformParams params{
      problem, row_vectors, shape[0] * row_vectors,
      FastDivisor(static_cast<int>(ceil_div(std::max<int64_t>(problem.channels, 1), kAtomChannels))),
      problem.channels % kVectorValues == 0 && has_whole_vectors(problem.weight, dtype)};
  const auto kernel =
      dtype == Dtype::kFloat16 ? &transform_filters<Dtype::kFloat16> : &transform_filters<Dtype::kBfloat16>;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(ceil_div(params.vectors, kThreads), queue.gpu, sm_limit), kThreads}, &params);
}

const Registration kTransformKernel(
    simple_kernel<TransformProblem, launch_filter_transform>("filter transform"));

}  // namespace ridgeline::gpu
