// The group norm kernel. A block computes the statistics of its slice, and then reads the slice again,
// usually from shared memory or a cache, to write the result.
#include <bit>

#include "backend/cuda/common/norm/held_strip.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/runtime/registry.h"

namespace ridgeline::gpu {
namespace {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr bool kHasClusters = false;
#else
constexpr bool kHasClusters = true;
#endif

// The blocks of a cluster take the slices of one strip. Without clusters, neighbouring blocks take different
// strips of the same pixels.
RL_DEVICE Slice slice_at(const GroupParams& params, int64_t block) {
  const GpuGroupNormPlan& plan = params.plan;
  const int64_t in_image = block % (params.strips * plan.slices);
  const auto index = static_cast<int>(plan.clustered ? in_image % plan.slices : in_image / params.strips);
  const int64_t strip = plan.clustered ? in_image / plan.slices : in_image % params.strips;
  const int64_t first_pixel = index * plan.slice_pixels;
  return {block / (params.strips * plan.slices), strip * plan.strip_groups, index, first_pixel,
          smaller(plan.slice_pixels, params.problem.pixels - first_pixel)};
}

RL_DEVICE void open_reduction_buffer(const GpuGroupNormPlan& plan) {
  Barrier& barrier = GroupShared::get().reduction_buffer_barrier;
  if (threadIdx.x == 0) barrier.initialise(1);
  __syncwarp();
  publish_barriers(true);
  // Parts may arrive before this, but the phase cannot end without it.
  if (threadIdx.x == 0) barrier.arrive_expecting(plan.strip_groups * plan.slices * sizeof(float4));
  __syncwarp();
}

// Sends this slice's moments of each group to every block of the cluster, and waits for theirs.
RL_DEVICE void exchange_parts(const GpuGroupNormPlan& plan, const Slice& slice, const Team& team,
                              const Part& own) {
  GroupShared& shared = GroupShared::get();
  if (team.index() < plan.strip_groups && team.member() < plan.slices) {
    ptx::send(ptx::address_in_block(&shared.reduction_buffer[team.index()][slice.index], team.member()),
              ptx::address_in_block(&shared.reduction_buffer_barrier, team.member()), own.count, own.mean,
              own.squares, 0);
  }
  shared.reduction_buffer_barrier.wait(0);
  __syncwarp();
}

template <class Layout>
__global__ void __launch_bounds__(Layout::kThreads, Layout::kBlocksPerSm)
    group_norm(const __grid_constant__ GroupParams params) {
  GroupShared& shared = GroupShared::get();
  const GroupNormProblem& problem = params.problem;
  const GpuGroupNormPlan& plan = params.plan;
  const Team team(params.team, shared.scratch);
  const bool has_group = team.index() < plan.strip_groups;
  const auto values = static_cast<float>(problem.pixels * problem.channels);
  if constexpr (kHasClusters && !Layout::kHolds) {
    if (plan.clustered) open_reduction_buffer(plan);
  }
  for (int64_t block = blockIdx.x; block < params.blocks; block += gridDim.x) {
    const Slice slice = slice_at(params, block);
    const int64_t first_part =
        (slice.image * problem.groups + slice.first_group + team.index()) * plan.slices;
    Layout layout(params, slice);
    __syncthreads();
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (!params.measures_only) layout.fetch();
    // The barrier is set up while the loads are in flight, since a block that needs a whole SM seldom starts
    // before the PDL wait. A clustered block runs this loop only once.
    if constexpr (kHasClusters && Layout::kHolds) {
      if (plan.clustered) open_reduction_buffer(plan);
    }
    Part whole = params.parts == nullptr || params.measures_only
                     ? layout.measure(team)
                     : merged(team, has_group ? plan.slices : 0, values,
                              [&](int index) { return params.parts[first_part + index]; });
    const bool leads = has_group && team.member() == 0;
    if (params.measures_only) {
      if (leads) params.parts[first_part + slice.index] = whole;
      continue;
    }
    if constexpr (kHasClusters) {
      if (plan.clustered) {
        exchange_parts(plan, slice, team, whole);
        whole = merged(Team(kMaxClusterSize, shared.scratch), has_group ? plan.slices : 0, values,
                       [&](int index) {
                         const float4 part = shared.reduction_buffer[team.index()][index];
                         return Part{part.x, part.y, part.z};
                       });
      }
    }
    if (leads) shared.by_group[team.index()] = {whole.mean, whole.inverse_deviation(problem.epsilon)};
    __syncthreads();
    layout.adopt(shared.by_group);
    if (problem.activation.kind == ActivationKind::kNone) layout.write([](float value) { return value; });
    visit_activation<ptx::FastMath>(problem.activation, [&](auto function) { layout.write(function); });
  }
}

auto strip_kernel(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return &group_norm<ChannelStrip<Dtype::kFloat32>>;
  return dtype == Dtype::kFloat16 ? &group_norm<ChannelStrip<Dtype::kFloat16>>
                                  : &group_norm<ChannelStrip<Dtype::kBfloat16>>;
}

auto kernel_for(const GpuGroupNormPlan& plan, Dtype dtype) {
  if (plan.held_bytes == 0) return plan.channels_last ? strip_kernel(dtype) : &group_norm<Planes>;
  return dtype == Dtype::kFloat16 ? &group_norm<HeldStrip<Dtype::kFloat16>>
                                  : &group_norm<HeldStrip<Dtype::kBfloat16>>;
}

static_assert(sizeof(GroupShared) + kMostHeldBytes <= kHopperSharedBytes);

void launch_group_norm(const Queue& queue, const GroupNormProblem& problem, const GpuGroupNormPlan& plan,
                       std::byte* workspace) {
  const int channels = plan.channels_last ? static_cast<int>(problem.channels) : kVectorValues;
  const int vectors = plan.strip_groups * channels / kVectorValues;
  const int64_t strips = problem.groups / plan.strip_groups;
  // A held strip has so few parts that one warp, which needs no barrier, merges them fastest.
  const int team = plan.threads / static_cast<int>(std::bit_ceil<unsigned>(plan.strip_groups));
  GroupParams params{
      problem,
      plan,
      FastDivisor(channels),
      FastDivisor(vectors),
      FastDivisor(plan.threads / vectors),
      plan.held_bytes > 0 ? std::min(team, 32) : team,
      strips,
      problem.images * strips * plan.slices,
      plan.workspace_bytes > 0 ? reinterpret_cast<Part*>(workspace) : nullptr,
      false,
      has_whole_vectors(problem.weight, problem.x.dtype) && has_whole_vectors(problem.bias, problem.x.dtype)};
  const auto* kernel = reinterpret_cast<const void*>(kernel_for(plan, problem.x.dtype));
  for (const bool measures_only : {true, false}) {
    if (measures_only && params.parts == nullptr) continue;
    params.measures_only = measures_only;
    launch(queue, kernel,
           {looping_grid(params.blocks, queue.gpu, plan.sm_limit), plan.threads,
            int{sizeof(GroupShared)} + plan.held_bytes, plan.clustered ? plan.slices : 1},
           &params);
  }
}

const Registration kGroupNormKernel(
    planned_kernel<GroupNormProblem, GpuGroupNormPlan, plan_gpu_norm, launch_group_norm>(
        {}, gpu_norm_kernels<GroupNormProblem>));

}  // namespace
}  // namespace ridgeline::gpu
