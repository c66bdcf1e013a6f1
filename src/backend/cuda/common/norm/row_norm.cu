// The layer norm and RMS norm kernels. A team of threads takes each row.
#include "backend/cuda/common/norm/short_rows.h"
#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/packed_vector.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "core/arithmetic.h"

namespace ridgeline::gpu {
namespace {

constexpr int kLeastThreads = 128;
constexpr int kScaleColumns = RowNormProblem::kScaleColumns;
constexpr int kLongestWarpRow = 2048;

using Place = RowNormProblem::Place;

struct RowParams {
  RowNormProblem problem;
  int team;
  int block_rows;
  int64_t rows;
  float inverse_columns;
};

struct Normalizer {
  float mean = 0;
  float factor = 1;

  RL_DEVICE float operator()(float value) const { return (value - mean) * factor; }
};

// Computes a row's statistics. `for_each(visit)` must visit this thread's values. The pass that squares their
// distances from the mean also finds the mean's rounding error, so that a constant row gives zeros.
template <class ForEach>
RL_DEVICE Normalizer measure(const RowParams& params, const Team& team, ForEach&& for_each) {
  float mean = 0;
  float sums[2] = {};
  if (params.problem.statistic == RowStatistic::kVariance) {
    for_each([&](float value) { mean += value; });
    mean = team.sum(mean) * params.inverse_columns;
    for_each([&](float value) {
      const float distance = value - mean;
      sums[0] += distance;
      sums[1] = fmaf(distance, distance, sums[1]);
    });
    team.add_up(sums);
  } else {
    for_each([&](float value) { sums[1] = fmaf(value, value, sums[1]); });
    sums[1] = team.sum(sums[1]);
  }
  const float shift = sums[0] * params.inverse_columns;
  const float variance = ptx::FastMath::at_least(fmaf(-shift, shift, sums[1] * params.inverse_columns), 0);
  return {mean + shift, 1.0F / sqrtf(params.problem.with_epsilon(variance))};
}

// Chooses the FP8 scale of the scale block that `kLanes` neighbouring lanes hold, and scales `values` ready
// for rounding. The whole warp must call this.
template <int kLanes, int kCount>
RL_DEVICE BlockScale scale_block(float (&values)[kCount]) {
  uint32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = max(amax, magnitude_bits(value));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    amax = max(amax, __shfl_xor_sync(Team::kWholeWarp, amax, distance));
  const BlockScale block = RowNormProblem::scale_rule().choose(amax, 1.0F);
#pragma unroll
  for (float& value : values) value = block.valid() ? value * block.multiplier : 0.0F;
  return block;
}

RL_DEVICE void store_quantized(const RowNormProblem& problem, const Place& place, int column, bool inside,
                               VectorValues& values) {
  const BlockScale block = scale_block<kScaleColumns / kVectorValues>(values);
  if (!inside) return;
  write_at(problem.out.address(place.batch, place.row, column),
           Words<kVectorValues>{{round_four<E4m3>(values), round_four<E4m3>(values + 4)}});
  if (column % kScaleColumns == 0)
    write_at(problem.out_scales.address(place.batch, place.row, column / kScaleColumns), block.scale);
}

// In these two, `for_each_result(visit)` computes a row, and calls visit(index, column, inside, values) for
// each of the thread's vectors.
template <int kVectors, class ForEachResult>
RL_DEVICE void store_with_one_scale(const RowNormProblem& problem, const Place& place, const Team& team,
                                    int held, ForEachResult&& for_each_result) {
  VectorValues results[kVectors] = {};
  uint32_t amax = 0;
  for_each_result([&](int index, int /*column*/, bool inside, const VectorValues& values) {
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      results[index][i] = values[i];
      if (inside) amax = max(amax, magnitude_bits(values[i]));
    }
  });
  const BlockScale whole = RowNormProblem::scale_rule().choose(team.maximum(amax), 1.0F);
  if (held > 0 && team.member() == 0)
    write_at(problem.out_scales.address(place.batch, place.row, 0), whole.scale);
  std::byte* out = problem.out.address(place.batch, place.row, team.member() * kVectorValues);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
#pragma unroll
    for (float& value : results[i]) value *= whole.multiplier;
    const Words<kVectorValues> codes{{round_four<E4m3>(results[i]), round_four<E4m3>(results[i] + 4)}};
    if (i < held)
      write_at(out + i * team.size() * kVectorValues, whole.valid() ? codes : Words<kVectorValues>{});
  }
}

template <class ForEachResult>
RL_DEVICE void store_in_any_type(const RowNormProblem& problem, const Place& place, std::byte* out,
                                 ForEachResult&& for_each_result) {
  for_each_result([&](int /*index*/, int column, bool inside, VectorValues& values) {
    if (problem.out_scales.present()) {
#pragma unroll
      for (float& value : values) value = inside ? value : 0;
      store_quantized(problem, place, column, inside, values);
    } else if (inside) {
      visit_dtype(problem.out.dtype, [&](auto dtype) {
        PackedVector<dtype.kValue>::rounded(values).store(out + column * size_of(dtype.kValue));
      });
    }
  });
}

// The vectors of one row that a thread holds in registers.
template <Dtype kDtype, int kVectors = kHeldVectors>
struct HeldVectors {
  PackedVector<kDtype> vectors[kVectors];

  RL_DEVICE void load(const Matrix& matrix, const Place& place, const Team& team, int held) {
    const std::byte* first =
        matrix.address(place.batch, place.row, 0) + team.member() * PackedVector<kDtype>::kBytes;
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = PackedVector<kDtype>::at(first + i * team.size() * PackedVector<kDtype>::kBytes,
                                            i < held && matrix.present());
  }
};

template <Dtype kDtype>
RL_DEVICE void add_residual(const RowNormProblem& problem, const Place& place, const Team& team, int held,
                            HeldVectors<kDtype>& row) {
  HeldVectors<kDtype> residual;
  residual.load(problem.residual, place, team, held);
  std::byte* sum = problem.sum.address(place.batch, place.row, 0);
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) {
    VectorValues values;
#pragma unroll
    for (int j = 0; j < kVectorValues; ++j) values[j] = row.vectors[i][j] + residual.vectors[i][j];
    row.vectors[i] = PackedVector<kDtype>::rounded(values);
    if (i < held)
      row.vectors[i].store(sum + (i * team.size() + team.member()) * PackedVector<kDtype>::kBytes);
  }
}

// The kernel that holds rows in registers. With kPlain (see is_modulation) it has code and
// registers only for the vectors that a thread holds.
template <Dtype kDtype, Dtype kFactors, bool kPlain = false, int kVectors = kHeldVectors,
          bool kQuantizes = false>
__global__ void __launch_bounds__(kLargestRowTeam, kPlain&& kVectors <= 3 ? 2 : 1)
    norm_held_rows(const __grid_constant__ RowParams params) {
  // Where registers allow, the weight and bias are loaded along with the row.
  constexpr bool kFetchesEarly = size_of(kFactors) == 2;
  const RowNormProblem& problem = params.problem;
  __shared__ Team::Scratch scratch;
  const Team team(params.team, scratch);
  const int vectors = (static_cast<int>(problem.columns) / kVectorValues - team.member() + team.size() - 1) >>
                      (__ffs(team.size()) - 1);
  for (int64_t first = int64_t{blockIdx.x} * params.block_rows; first < params.rows;
       first += int64_t{gridDim.x} * params.block_rows) {
    const int held = first + team.index() < params.rows ? vectors : 0;
    const Place place = problem.place_of(first + team.index());
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    HeldVectors<kDtype, kVectors> row;
    HeldVectors<kFactors, kVectors> weight;
    HeldVectors<kFactors, kVectors> bias;
    row.load(problem.x, place, team, held);
    if constexpr (!kPlain) {
      if (problem.residual.present()) add_residual(problem, place, team, held, row);
    }
    if constexpr (kFetchesEarly) {
      weight.load(problem.weight, place, team, held);
      bias.load(problem.bias, place, team, held);
    }
    const Normalizer normalizer = measure(params, team, [&](auto&& visit) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i >= held) break;
#pragma unroll
        for (int j = 0; j < kVectorValues; ++j) visit(row.vectors[i][j]);
      }
    });

    const std::byte* weights = problem.weight.address(place.batch, place.row, 0);
    const std::byte* biases = problem.bias.address(place.batch, place.row, 0);
    const auto for_each_result = [&](auto&& visit) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * team.size() * kVectorValues >= problem.columns) break;
        const int column = (i * team.size() + team.member()) * kVectorValues;
        if constexpr (!kFetchesEarly) {
          weight.vectors[i] = PackedVector<kFactors>::at(weights + column * size_of(kFactors),
                                                         i < held && problem.weight.present());
          bias.vectors[i] = PackedVector<kFactors>::at(biases + column * size_of(kFactors),
                                                       i < held && problem.bias.present());
        }
        VectorValues values;
#pragma unroll
        for (int j = 0; j < kVectorValues; ++j)
          values[j] =
              fmaf(normalizer(row.vectors[i][j]),
                   problem.with_offset(kPlain || problem.weight.present() ? weight.vectors[i][j] : 1.0F),
                   bias.vectors[i][j]);
        if constexpr (!kPlain) activate(problem.activation, values);
        visit(i, column, i < held, values);
      }
    };
    std::byte* out = problem.out.address(place.batch, place.row, 0);
    if constexpr (kQuantizes) {
      store_with_one_scale<kVectors>(problem, place, team, held, for_each_result);
    } else if constexpr (kPlain) {
      for_each_result([&](int /*index*/, int column, bool inside, const VectorValues& values) {
        if (inside) PackedVector<kDtype>::rounded(values).store(out + column * size_of(kDtype));
      });
    } else {
      store_in_any_type(problem, place, out, for_each_result);
    }
  }
}

RL_DEVICE float summed_value(const RowNormProblem& problem, const Place& place, int64_t column) {
  const float x = problem.x.load(place.batch, place.row, column);
  if (!problem.residual.present()) return x;
  return upcast(round_to(x + problem.residual.load(place.batch, place.row, column), problem.sum.dtype),
                problem.sum.dtype);
}

// Normalises and stores the columns of one scale block. The whole warp must call this.
RL_DEVICE void write_share(const RowNormProblem& problem, const Place& place, int64_t first,
                           const Normalizer& normalizer) {
  constexpr int kPerLane = kScaleColumns / 32;
  const auto [batch, row] = place;
  first += ptx::lane_index();
  float values[kPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int64_t column = first + 32 * i;
    if (column >= problem.columns) continue;
    const float value = summed_value(problem, place, column);
    if (problem.sum.present()) problem.sum.store(batch, row, column, value);
    values[i] =
        fmaf(normalizer(value),
             problem.with_offset(problem.weight.present() ? problem.weight.load(batch, row, column) : 1.0F),
             problem.bias.present() ? problem.bias.load(batch, row, column) : 0.0F);
    visit_activation<ptx::FastMath>(problem.activation,
                                    [&](auto function) { values[i] = function(values[i]); });
  }
  if (problem.out_scales.present()) {
    const BlockScale block = scale_block<32>(values);
    if (ptx::lane_index() == 0)
      write_at(problem.out_scales.address(batch, row, first / kScaleColumns), block.scale);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int64_t column = first + 32 * i;
    if (column >= problem.columns) continue;
    if (problem.out_scales.present()) {
      write_at(problem.out.address(batch, row, column), static_cast<uint8_t>(E4m3::round(values[i])));
    } else {
      problem.out.store(batch, row, column, values[i]);
    }
  }
}

__global__ void __launch_bounds__(kLargestRowTeam) norm_any_rows(const __grid_constant__ RowParams params) {
  const RowNormProblem& problem = params.problem;
  __shared__ Team::Scratch scratch;
  const Team team(params.team, scratch);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t first = int64_t{blockIdx.x} * params.block_rows; first < params.rows;
       first += int64_t{gridDim.x} * params.block_rows) {
    const int64_t columns = first + team.index() < params.rows ? problem.columns : 0;
    const Place place = problem.place_of(first + team.index());
    Normalizer normalizer;
    if (problem.statistic != RowStatistic::kNone) {
      normalizer = measure(params, team, [&](auto&& visit) {
        for (int64_t column = team.member(); column < columns; column += team.size())
          visit(summed_value(problem, place, column));
      });
    }
    for (int64_t column = team.member() / 32 * kScaleColumns; column < columns;
         column += team.size() / 32 * kScaleColumns)
      write_share(problem, place, column, normalizer);
  }
}

template <Dtype kDtype, Dtype kFactors>
auto held_kernel_with(const RowNormProblem& problem, int team) {
  if constexpr (size_of(kDtype) == 2) {
    const int64_t vectors = ceil_div(problem.columns, team * kVectorValues);
    if (problem.scales_whole_rows)
      return vectors <= 3 ? &norm_held_rows<kDtype, kFactors, true, 3, true>
                          : &norm_held_rows<kDtype, kFactors, true, kHeldVectors, true>;
    if (is_modulation(problem)) {
      if (vectors <= 2) return &norm_held_rows<kDtype, kFactors, true, 2>;
      return vectors == 3 ? &norm_held_rows<kDtype, kFactors, true, 3>
                          : &norm_held_rows<kDtype, kFactors, true>;
    }
  }
  return &norm_held_rows<kDtype, kFactors>;
}

template <Dtype kDtype>
auto held_kernel(const RowNormProblem& problem, int team) {
  const Dtype factors = dtype_of_factors(problem);
  if (factors == Dtype::kFloat32) return held_kernel_with<kDtype, Dtype::kFloat32>(problem, team);
  if constexpr (kDtype == Dtype::kFloat32) {
    return factors == Dtype::kFloat16 ? held_kernel_with<kDtype, Dtype::kFloat16>(problem, team)
                                      : held_kernel_with<kDtype, Dtype::kBfloat16>(problem, team);
  } else {
    return held_kernel_with<kDtype, kDtype>(problem, team);
  }
}

auto held_kernel(const RowNormProblem& problem, int team) {
  if (problem.x.dtype == Dtype::kFloat32) return held_kernel<Dtype::kFloat32>(problem, team);
  return problem.x.dtype == Dtype::kFloat16 ? held_kernel<Dtype::kFloat16>(problem, team)
                                            : held_kernel<Dtype::kBfloat16>(problem, team);
}

void launch_row_norm(const Queue& queue, const RowNormProblem& problem, const GpuRowNormPlan& plan) {
  if (plan.short_rows) return launch_short_rows(queue, problem, plan);
  const int team = plan.team > 0 ? plan.team : (problem.columns <= kLongestWarpRow ? 32 : kLargestRowTeam);
  const int threads = std::max(team, kLeastThreads);
  const RowParams params{problem, team, threads / team, problem.all_rows(),
                         1.0F / static_cast<float>(problem.columns)};
  const auto kernel = plan.team > 0 ? held_kernel(problem, team) : &norm_any_rows;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {looping_grid(ceil_div(params.rows, params.block_rows), queue.gpu, plan.sm_limit), threads},
         &params);
}

const Registration kRowNormKernel(planned_kernel<RowNormProblem, GpuRowNormPlan, plan_gpu_norm,
                                                 launch_row_norm>({}, gpu_norm_kernels<RowNormProblem>));

}  // namespace
}  // namespace ridgeline::gpu
