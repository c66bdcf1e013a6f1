// The kernel for rotary position embedding. A team of lanes takes one head.
#include <bit>

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/rope/aligned_quads.cuh"
#include "backend/cuda/common/rope/bundles.h"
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
  int64_t first_token;
  int head_count;  // Of this launch.
};

template <class Quads, class TableQuads>
__global__ void __launch_bounds__(kThreads) rope(const __grid_constant__ RopeParams params) {
  using Unit = HeadUnit<Quads, TableQuads>;
  const Rotation& rotation = params.problem.rotation;
  const int team = 1 << params.team_shift;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);
  const int teams = kThreads >> params.team_shift;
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

template <Dtype kDtype>
auto kernel_for(const RopeProblem& problem) {
  if (has_aligned_quads(problem, kDtype, kDtype)) return &rope<AlignedQuads<kDtype>, AlignedQuads<kDtype>>;
  if (has_aligned_quads(problem, kDtype, Dtype::kFloat32))
    return &rope<AlignedQuads<kDtype>, AlignedQuads<Dtype::kFloat32>>;
  return &rope<StridedQuads, StridedQuads>;
}

void launch_rope(const Queue& queue, const RopeProblem& problem, int sm_limit) {
  constexpr int kMostHeads = 1 << 30;  // In one launch, which counts them in 32 bits.
  constexpr int kFewestHeadsInBundles = 1 << 13;
  if (problem.heads() == 0) return;
  const bool is_long =
      problem.heads() >= kBundleHeads && problem.tokens * problem.heads() >= kFewestHeadsInBundles;
  if (problem.norms_tokens || (is_long && has_bundles(problem)))
    return launch_rope_bundles(queue, problem, sm_limit);
  auto kernel = kernel_for<Dtype::kFloat32>(problem);
  if (problem.arrays[0].x.dtype == Dtype::kBfloat16) kernel = kernel_for<Dtype::kBfloat16>(problem);
  if (problem.arrays[0].x.dtype == Dtype::kFloat16) kernel = kernel_for<Dtype::kFloat16>(problem);
  const int team_shift = std::countr_zero(static_cast<unsigned>(rope_team(problem)));
  const int heads = problem.heads();
  const int64_t most_tokens = kMostHeads / heads;
  for (int64_t token = 0; token < problem.tokens; token += most_tokens) {
    const RopeParams params{problem, FastDivisor(heads), team_shift, token,
                            static_cast<int>(smaller(most_tokens, problem.tokens - token)) * heads};
    launch(queue, reinterpret_cast<const void*>(kernel),
           {looping_grid(ceil_div(params.head_count, kThreads >> team_shift), queue.gpu, sm_limit), kThreads},
           &params);
  }
}

const Registration kRopeKernel(simple_kernel<RopeProblem, launch_rope>("rope"));

}  // namespace
}  // namespace ridgeline::gpu
