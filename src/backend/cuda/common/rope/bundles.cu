// Rotary position embedding for long sequences, where the general kernel is bound by its instructions. A team
// of lanes takes a bundle of one token's heads, and loads their tables once. It gives the general kernel's
// bits.
#include "backend/cuda/common/rope/bundles.h"

#include <bit>

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/rope/aligned_quads.cuh"
#include "backend/cuda/plan/rope/gpu_plan.h"

namespace ridgeline::gpu {
namespace {

constexpr int kUsualThreads = 128;
constexpr int kUnitValues = 8;

struct BundleParams {
  RopeProblem problem;
  FastDivisor bundles;  // Of a token.
  int team_shift;
  int teams;  // Of a block. Under a norm over tokens they take whole tokens, and some lanes may be left over.
  int64_t first_token;
  int bundle_count;  // Of this launch.
};

// A lane's eight values of a head, as in HeadUnit: two quads, which start at `columns`.
template <Dtype kDtype, bool kInterleaved>
struct Unit {
  uint32_t words[4] = {};

  RL_DEVICE void load(const std::byte* head, const int (&columns)[2]) {
    if constexpr (kInterleaved) {
      const auto both = read_at<Words<16>>(head + 2 * columns[0]);
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = both.words[i];
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto quad = read_at<Words<8>>(head + 2 * columns[half]);
        words[2 * half] = quad.words[0];
        words[2 * half + 1] = quad.words[1];
      }
    }
  }

  RL_DEVICE static void store(std::byte* head, const int (&columns)[2], const float (&values)[kUnitValues]) {
    const auto pair = [&](int i) { return ptx::round_pair<kDtype>(values[2 * i], values[2 * i + 1]); };
    if constexpr (kInterleaved) {
      write_at(head + 2 * columns[0], Words<16>{{pair(0), pair(1), pair(2), pair(3)}});
    } else {
      write_at(head + 2 * columns[0], Words<8>{{pair(0), pair(1)}});
      write_at(head + 2 * columns[1], Words<8>{{pair(2), pair(3)}});
    }
  }

  RL_DEVICE float operator[](int i) const { return upcast(words[i / 2] >> i % 2 * 16, kDtype); }
};

// A table's entry for each of a unit's values.
template <Dtype kTableDtype, bool kInterleaved>
RL_DEVICE void load_table(const Matrix& table, int64_t token, const int (&columns)[2], int unit, bool is_full,
                          float (&entries)[kUnitValues]) {
  using Quads = AlignedQuads<kTableDtype>;
  const Matrix row{table.data + token * table.batch_strides.outer * Quads::kSize};
  if (is_full) {
    const typename Quads::Quad quads[] = {Quads::load(row, columns[0], 4), Quads::load(row, columns[1], 4)};
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) entries[i] = quads[i / 4][i % 4];
  } else {
    const typename Quads::Quad quad = Quads::load(row, 4 * unit, 4);
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) entries[i] = quad[kInterleaved ? i / 2 : i % 4];
  }
}

// Sums a value over the teams that hold one token's bundles. The whole block must call this.
RL_DEVICE float sum_over_token(const BundleParams& params, float own, int own_team, int bundle) {
  __shared__ float by_team[kMostRopeThreads];
  float sums[] = {own};
  Team::add_among_lanes(sums, 1 << params.team_shift);
  __syncthreads();
  if (static_cast<int>(threadIdx.x) == own_team << params.team_shift) by_team[own_team] = sums[0];
  __syncthreads();
  const float* first = by_team + min(max(own_team - bundle, 0), params.teams - params.bundles.divisor());
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < params.bundles.divisor(); ++i) sum += first[i];
  return sum;
}

// Finds what each head's values are multiplied by, to normalise them. The whole block must call this.
template <class Held>
RL_DEVICE void measure(const BundleParams& params, const Held (&heads)[kBundleHeads], int own_team,
                       int bundle, float (&factors)[kBundleHeads]) {
  const RopeProblem& problem = params.problem;
  const auto factor_of = [&](float squares) {
    return rsqrtf(squares * (1 / static_cast<float>(problem.arrays[0].columns)) + problem.rotation.epsilon);
  };
  float squares[kBundleHeads] = {};
#pragma unroll
  for (int head = 0; head < kBundleHeads; ++head) {
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) squares[head] = fmaf(heads[head][i], heads[head][i], squares[head]);
  }
  if (problem.norms_tokens) {
    const float all =
        sum_over_token(params, squares[0] + squares[1] + squares[2] + squares[3], own_team, bundle);
    const float factor = factor_of(all / static_cast<float>(problem.arrays[0].heads));
#pragma unroll
    for (float& each : factors) each = factor;
  } else {
    Team::add_among_lanes(squares, 1 << params.team_shift);
#pragma unroll
    for (int head = 0; head < kBundleHeads; ++head) factors[head] = factor_of(squares[head]);
  }
}

template <Dtype kDtype, Dtype kTableDtype, bool kInterleaved>
__global__ void __launch_bounds__(kMostRopeThreads, 4)
    rope_bundles(const __grid_constant__ BundleParams params) {
  using Held = Unit<kDtype, kInterleaved>;
  const RopeProblem& problem = params.problem;
  const Rotation& rotation = problem.rotation;
  const HeadArray& array = problem.arrays[0];
  const int own_team = static_cast<int>(threadIdx.x >> params.team_shift);
  const int unit = static_cast<int>(threadIdx.x) - (own_team << params.team_shift);
  const bool turns = kUnitValues * unit < rotation.turned;
  const bool apart = turns && !kInterleaved;
  const int columns[] = {apart ? 4 * unit : kUnitValues * unit,
                         apart ? 4 * unit + rotation.turned / 2 : kUnitValues * unit + 4};
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int first = static_cast<int>(blockIdx.x) * params.teams; first < params.bundle_count;
       first += static_cast<int>(gridDim.x) * params.teams) {
    const auto [own_token, bundle] = params.bundles.divide(min(first + own_team, params.bundle_count - 1));
    const bool works =
        own_team < params.teams && first + own_team < params.bundle_count && columns[0] < array.columns;
    const int count = works ? array.heads - bundle * kBundleHeads : 0;
    const int64_t token = params.first_token + own_token;
    const auto head_of = [&](const Matrix& matrix, int head) {
      return matrix.data +
             2 * (token * matrix.batch_strides.outer + bundle * kBundleHeads * matrix.row_stride) +
             2 * head * matrix.row_stride;
    };
    Held heads[kBundleHeads];
#pragma unroll
    for (int head = 0; head < kBundleHeads; ++head) {
      if (head < count) heads[head].load(head_of(array.x, head), columns);
    }
    float cos[kUnitValues] = {};
    float sin[kUnitValues] = {};
    if (turns) {
      load_table<kTableDtype, kInterleaved>(problem.cos, token, columns, unit, rotation.full_tables, cos);
      load_table<kTableDtype, kInterleaved>(problem.sin, token, columns, unit, rotation.full_tables, sin);
    }
    float factors[kBundleHeads] = {};
    if (array.norm.present()) measure(params, heads, own_team, bundle, factors);
#pragma unroll
    for (int head = 0; head < kBundleHeads; ++head) {
      if (head >= count) break;
      float values[kUnitValues];
#pragma unroll
      for (int i = 0; i < kUnitValues; ++i) values[i] = heads[head][i];
      if (array.norm.present()) {
        Held weights;
        weights.load(head_of(array.norm, head), columns);
#pragma unroll
        for (int i = 0; i < kUnitValues; ++i)
          values[i] *= factors[head] * (weights[i] + rotation.weight_offset);
      }
#pragma unroll
      for (int pair = 0; pair < 4 && turns; ++pair) {
        const int low = kInterleaved ? 2 * pair : pair;
        const int high = low + (kInterleaved ? 1 : 4);
        const float before = values[low];
        values[low] = before * cos[low] - values[high] * sin[low];
        values[high] = values[high] * cos[high] + before * sin[high];
      }
      Held::store(head_of(array.out, head), columns, values);
    }
  }
}

template <Dtype kDtype>
auto kernel_for(const RopeProblem& problem) {
  constexpr Dtype kWide = Dtype::kFloat32;
  if (problem.cos.dtype == kWide)
    return problem.rotation.interleaved ? &rope_bundles<kDtype, kWide, true>
                                        : &rope_bundles<kDtype, kWide, false>;
  return problem.rotation.interleaved ? &rope_bundles<kDtype, kDtype, true>
                                      : &rope_bundles<kDtype, kDtype, false>;
}

}  // namespace

void launch_rope_bundles(const Queue& queue, const RopeProblem& problem, int sm_limit) {
  constexpr int kMostBundles = 1 << 30;  // In one launch, which counts them in 32 bits.
  const auto kernel = problem.arrays[0].x.dtype == Dtype::kFloat16 ? kernel_for<Dtype::kFloat16>(problem)
                                                                   : kernel_for<Dtype::kBfloat16>(problem);
  const int team = rope_team(problem);
  const int bundles = ceil_div(problem.heads(), kBundleHeads);
  const int usual_teams = kUsualThreads / team;
  const int teams = problem.norms_tokens ? std::max(1, usual_teams / bundles) * bundles : usual_teams;
  const int64_t most_tokens = kMostBundles / bundles;
  for (int64_t token = 0; token < problem.tokens; token += most_tokens) {
    const BundleParams params{problem,
                              FastDivisor(bundles),
                              std::countr_zero(static_cast<unsigned>(team)),
                              teams,
                              token,
                              static_cast<int>(smaller(most_tokens, problem.tokens - token)) * bundles};
    launch(queue, reinterpret_cast<const void*>(kernel),
           {looping_grid(ceil_div(params.bundle_count, teams), queue.gpu, sm_limit),
            round_up(teams * team, kWarpSize)},
           &params);
  }
}

}  // namespace ridgeline::gpu
