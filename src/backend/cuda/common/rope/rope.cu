// The kernel for rotary position embedding. A team of lanes takes one head.
#include <bit>

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/rope/aligned_quads.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sync/parameters.cuh"
#include "backend/cuda/plan/gemm/tile.h"
#include "backend/cuda/plan/rope/gpu_plan.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 128;

struct RopeParams {
  RopeProblem problem;
  FastDivisor heads;
  int team_shift;
  int teams;  // Of a block. With a norm over tokens, they take whole tokens, and some lanes may be left over.
  int64_t first_token;
  int head_count;  // Of this launch.
};

template <class Quads, class TableQuads>
__global__ void __launch_bounds__(kThreads) rope(const __grid_constant__ RopeParams params) {
  using Unit = HeadUnit<Quads, TableQuads>;
  const Rotation& rotation = params.problem.rotation;
  const int team = 1 << params.team_shift;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);
  const int teams = params.teams;
  for (const HeadArray& array : params.problem.arrays) {
    if (array.norm.present() && threadIdx.x == 0)
      ptx::prefetch(array.norm.address({}, 0, blockIdx.x % 2 * (array.columns - 1)));
  }
  if (!touch_parameters(params)) return;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int first = static_cast<int>(blockIdx.x) * teams; first < params.head_count;
       first += static_cast<int>(gridDim.x) * teams) {
    const int index = first + static_cast<int>(threadIdx.x >> params.team_shift);
    const auto [token, own] = params.heads.divide(min(index, params.head_count - 1));
    Head head = params.problem.head(params.first_token + token, own);
    if (index >= params.head_count) head.columns = head.turned = 0;
    const Unit held(head, rotation, member);
    float squares[] = {held.sum_of_squares()};
#pragma unroll 1
    for (int unit = member + team; unit < head.units(); unit += team)
      squares[0] += Unit(head, rotation, unit).sum_of_squares();
    Team::add_among_lanes(squares, team);
    if (!head.out.present()) continue;
    held.write(head, rotation, squares[0]);
#pragma unroll 1
    for (int unit = member + team; unit < head.units(); unit += team)
      Unit(head, rotation, unit).write(head, rotation, squares[0]);
  }
}

// Sums a value over the teams that hold one token's bundles. The whole block must call this.
RL_DEVICE float sum_over_token(const RopeParams& params, float own, int own_team, int bundle) {
  __shared__ float by_team[kMostRopeThreads];
  float sums[] = {own};
  Team::add_among_lanes(sums, 1 << params.team_shift);
  __syncthreads();
  if (static_cast<int>(threadIdx.x) == own_team << params.team_shift) by_team[own_team] = sums[0];
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < params.heads.divisor(); ++i)
    sum += by_team[min(max(own_team - bundle, 0), params.teams - params.heads.divisor()) + i];
  return sum;
}

// For long sequences, where the kernel above is bound by its instructions. A team takes several heads of one
// token, and loads their tables once. `params.heads` counts such bundles.
template <class Quads, class TableQuads, bool kNormsTokens>
__global__ void __launch_bounds__(kMostRopeThreads) rope_bundles(const __grid_constant__ RopeParams params) {
  using Unit = HeadUnit<Quads, TableQuads>;
  const RopeProblem& problem = params.problem;
  const HeadArray& array = problem.arrays[0];
  const int team = 1 << params.team_shift;
  const int teams = params.teams;
  const int own_team = static_cast<int>(threadIdx.x >> params.team_shift);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int first = static_cast<int>(blockIdx.x) * teams; first < params.head_count;
       first += static_cast<int>(gridDim.x) * teams) {
    const int index = own_team < teams ? first + own_team : params.head_count;
    const auto [own_token, bundle] = params.heads.divide(min(index, params.head_count - 1));
    const int64_t token = params.first_token + own_token;
    const int count = index < params.head_count ? array.heads - bundle * kBundleHeads : 0;
    const auto head_at = [&](int i) {
      const auto row_of = [&](const Matrix& matrix) {
        const int64_t row = min(bundle * kBundleHeads + i, array.heads - 1);
        return Matrix{matrix.data +
                      (token * matrix.batch_strides.outer + row * matrix.row_stride) * Quads::kSize};
      };
      const auto table = [&](const Matrix& matrix) {
        return Matrix{matrix.data + token * matrix.batch_strides.outer * TableQuads::kSize};
      };
      return Head{row_of(array.x),
                  row_of(array.out),
                  table(problem.cos),
                  table(problem.sin),
                  kNormsTokens ? row_of(array.norm) : array.norm,
                  array.columns,
                  problem.rotation.turned};
    };
    const Unit leader(head_at(0), problem.rotation, static_cast<int>(threadIdx.x) & (team - 1));
    Unit units[kBundleHeads] = {leader, leader.of(head_at(1)), leader.of(head_at(2)), leader.of(head_at(3))};
    float squares[kBundleHeads] = {};
    if constexpr (kNormsTokens) {
      float own = 0;
#pragma unroll
      for (int i = 0; i < kBundleHeads; ++i) {
        if (i > 0) units[i].load_norm(head_at(i));
        own += i < count ? units[i].sum_of_squares() : 0;
      }
      const float mean = sum_over_token(params, own, own_team, bundle) / static_cast<float>(array.heads);
#pragma unroll
      for (float& each : squares) each = mean;
    } else if (array.norm.present()) {
#pragma unroll
      for (int i = 0; i < kBundleHeads; ++i) squares[i] = units[i].sum_of_squares();
      Team::add_among_lanes(squares, team);
    }
#pragma unroll
    for (int i = 0; i < kBundleHeads; ++i) {
      if (i < count) units[i].write(head_at(i), problem.rotation, squares[i]);
    }
  }
}

struct RopeKernel {
  void (*function)(RopeParams);
  int heads_at_once = 1;
};

template <class Quads, class TableQuads>
RopeKernel bundles_kernel(const RopeProblem& problem) {
  return {
      problem.norms_tokens ? &rope_bundles<Quads, TableQuads, true> : &rope_bundles<Quads, TableQuads, false>,
      kBundleHeads};
}

template <Dtype kDtype, Dtype kTableDtype>
RopeKernel aligned_kernel(const RopeProblem& problem) {
  constexpr int kFewestHeads = 1 << 13;
  const bool is_long = problem.heads() >= kBundleHeads && problem.tokens * problem.heads() >= kFewestHeads;
  if (problem.norms_tokens || (is_long && has_bundles(problem))) {
    if constexpr (size_of(kDtype) == 2) {
      if (has_neighbouring_quads(problem))
        return bundles_kernel<NeighbouringQuads<kDtype>, AlignedQuads<kTableDtype>>(problem);
    }
    return bundles_kernel<AlignedQuads<kDtype>, AlignedQuads<kTableDtype>>(problem);
  }
  return {&rope<AlignedQuads<kDtype>, AlignedQuads<kTableDtype>>};
}

template <Dtype kDtype>
RopeKernel kernel_for(const RopeProblem& problem) {
  if (has_aligned_quads(problem, kDtype, kDtype)) return aligned_kernel<kDtype, kDtype>(problem);
  if (has_aligned_quads(problem, kDtype, Dtype::kFloat32))
    return aligned_kernel<kDtype, Dtype::kFloat32>(problem);
  return {&rope<StridedQuads, StridedQuads>};
}

void launch_rope(const Queue& queue, const RopeProblem& problem, int sm_limit) {
  constexpr int kMostHeads = 1 << 30;  // In one launch, which counts them in 32 bits.
  if (problem.heads() == 0) return;
  auto kernel = kernel_for<Dtype::kFloat32>(problem);
  if (problem.arrays[0].x.dtype == Dtype::kBfloat16) kernel = kernel_for<Dtype::kBfloat16>(problem);
  if (problem.arrays[0].x.dtype == Dtype::kFloat16) kernel = kernel_for<Dtype::kFloat16>(problem);
  const int team = rope_team(problem);
  const int heads = ceil_div(problem.heads(), kernel.heads_at_once);
  const int teams = problem.norms_tokens ? std::max(1, kThreads / team / heads) * heads : kThreads / team;
  const int64_t most_tokens = kMostHeads / heads;
  for (int64_t token = 0; token < problem.tokens; token += most_tokens) {
    const RopeParams params{problem,
                            FastDivisor(heads),
                            std::countr_zero(static_cast<unsigned>(team)),
                            teams,
                            token,
                            static_cast<int>(smaller(most_tokens, problem.tokens - token)) * heads};
    launch(queue, reinterpret_cast<const void*>(kernel.function),
           {looping_grid(ceil_div(params.head_count, teams), queue.gpu, sm_limit),
            round_up(teams * team, kWarpSize)},
           &params);
  }
}

const Registration kRopeKernel(simple_kernel<RopeProblem, launch_rope>("rope"));

}  // namespace
}  // namespace ridgeline::gpu
