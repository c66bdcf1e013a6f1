// Rotates a new token, caches it and attends, in one launch. A short context is in shared memory before the
// kernel that makes q has ended.
#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/rope/aligned_quads.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sync/parameters.cuh"
#include "backend/cuda/plan/rope/gpu_plan.h"
#include "backend/cuda/sm90/decode/warp.cuh"

namespace ridgeline::gpu {
namespace {

// Describes one of the new token's rows, which goes to shared memory. It has no columns if it is not needed.
template <class Traits>
RL_DEVICE Head new_head(const RopeProblem& rope, const DecodeWork& work, int row) {
  const int which = min(max(row - kDecodeHeads + 1, 0), 2);
  const HeadArray& array = rope.arrays[which];
  const bool needed = row < work.heads || (row >= kDecodeHeads && row < Traits::kNewRows);
  return {.x = {array.x.address({work.sequence}, which == 0 ? work.first_head + row : work.kv_head, 0)},
          .out = {Traits::new_row(row)},
          .cos = {rope.cos.address({work.sequence}, 0, 0)},
          .sin = {rope.sin.address({work.sequence}, 0, 0)},
          .norm = {array.norm.data},
          .columns = needed ? array.columns : 0,
          .turned = needed && array.turns ? rope.rotation.turned : 0};
}

template <class Traits, Dtype kTableDtype>
RL_DEVICE void rotate_new_token(const RopeProblem& rope, const DecodeWork& work) {
  constexpr int kRowsAtOnce = Traits::kThreads / Traits::kVectors;
  const int member = static_cast<int>(threadIdx.x) % Traits::kVectors;
#pragma unroll
  for (int first = 0; first < Traits::kNewRows; first += kRowsAtOnce) {
    const Head head = new_head<Traits>(rope, work, first + static_cast<int>(threadIdx.x) / Traits::kVectors);
    if (first == 0) {
      if (head.norm.present() && 8 * member < head.columns) ptx::prefetch(head.norm.data + 16 * member);
      ptx::wait_for_previous_kernel();
      ptx::allow_next_kernel();
    }
    if (!ptx::any_lane(head.columns > 0)) continue;
    const HeadUnit<AlignedQuads<Traits::kDtype>, AlignedQuads<kTableDtype>> unit(head, rope.rotation, member);
    float squares[] = {unit.sum_of_squares()};
    Team::add_among_lanes(squares, Traits::kVectors);
    unit.write(head, rope.rotation, squares[0]);
  }
  __syncthreads();
}

// Merges part_at(0) to part_at(count - 1).
template <int kMost, class PartAt>
RL_DEVICE DecodePart merged(int count, PartAt&& part_at) {
  DecodePart sum{};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i < count) sum.total.most = fmaxf(sum.total.most, part_at(i).total.most);
  }
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i >= count) break;
    const auto [values, total] = part_at(i);
    const float share = share_of<ptx::FastMath>(total.most, sum.total.most);
    sum.total.sum = fmaf(share, total.sum, sum.total.sum);
    sum.values = {fmaf(share, values.x, sum.values.x), fmaf(share, values.y, sum.values.y),
                  fmaf(share, values.z, sum.values.z), fmaf(share, values.w, sum.values.w)};
  }
  return sum;
}

// The quads of the block's heads are numbered head by head.
template <class Traits>
RL_DEVICE void store_quad(const AttentionProblem& problem, const DecodeWork& work, int quad,
                          const DecodePart& part) {
  const int head = work.first_head + quad / Traits::kQuads;
  const int column = quad % Traits::kQuads * 4;
  const SoftmaxEnd end = finish_softmax<ptx::FastMath>(part.total, problem.sink_of(head));
  const float values[] = {end.result_of(part.values.x), end.result_of(part.values.y),
                          end.result_of(part.values.z), end.result_of(part.values.w)};
  const BatchIndex& strides = problem.out.batch_strides;
  AlignedQuads<Traits::kDtype>::store(
      {problem.out.data + 2 * (work.sequence * strides.outer + head * strides.inner)}, column,
      problem.head_dim - column, values);
}

// Merges the warps' results, and then the cluster's. Quad i is finished by the block of split i % splits.
template <class Traits>
RL_DEVICE void merge_and_store(const DecodeParams& params, const DecodeWork& work) {
  const int splits = 1 << params.split_shift;
  const int quads = work.heads * Traits::kQuads;
  const int owned = quads >> params.split_shift;
  Barrier& barrier = Traits::parts_barrier();
  __syncthreads();
#pragma unroll 1
  for (auto quad = static_cast<int>(threadIdx.x); quad < quads; quad += Traits::kThreads) {
    const DecodePart part = merged<Traits::kWarps>(Traits::kWarps, [&](int warp) {
      const float* sums = Traits::sums(warp, quad / Traits::kQuads);
      return DecodePart{reinterpret_cast<const float4*>(sums)[quad % Traits::kQuads],
                        *reinterpret_cast<const SoftmaxTotal*>(sums + Traits::kColumns)};
    });
    if (splits == 1) {
      store_quad<Traits>(params.problem.attention, work, quad, part);
      continue;
    }
    const int owner = quad & (splits - 1);
    const uint32_t slot =
        ptx::address_in_block(Traits::parts() + work.split * owned + (quad >> params.split_shift), owner);
    const uint32_t its_barrier = ptx::address_in_block(&barrier, owner);
    ptx::send(slot, its_barrier, part.values.x, part.values.y, part.values.z, part.values.w);
    ptx::send(slot + sizeof(float4), its_barrier, part.total.most, part.total.sum, 0, 0);
  }
  if (splits == 1) return;
  if (threadIdx.x == 0) barrier.arrive_expecting(quads * sizeof(DecodePart));
#pragma unroll 1
  for (auto own = static_cast<int>(threadIdx.x); own < owned; own += Traits::kThreads) {
    barrier.wait(0);
    store_quad<Traits>(
        params.problem.attention, work, own * splits + work.split,
        merged<kMaxClusterSize>(splits, [&](int split) { return Traits::parts()[split * owned + own]; }));
  }
}

template <class Traits, Dtype kTableDtype>
__global__ void __launch_bounds__(Traits::kThreads, 2) decode(const __grid_constant__ DecodeParams params) {
  if (!touch_parameters(params)) return;
  const DecodeWork work(params);
  if (!params.problem.cache_is_pdl_safe) ptx::wait_for_previous_kernel();
  DecodeWarp<Traits> warp(params, work);
  if (threadIdx.x == 0) Traits::parts_barrier().initialise(1);
#pragma unroll 1
  for (auto byte = static_cast<int>(threadIdx.x) * 16; byte < Traits::kNewRows * Traits::kPitch;
       byte += Traits::kThreads * 16)
    write_at(Traits::new_row(0) + byte, uint4{});
  publish_barriers(params.split_shift > 0);
  rotate_new_token<Traits, kTableDtype>(params.problem.rope, work);
  warp.attend();
  merge_and_store<Traits>(params, work);
}

template <Dtype kDtype, int kColumns = 64>
void launch_sized(const Queue& queue, const DecodeParams& params, const DecodePlan& plan) {
  if constexpr (kColumns < kLargestDecodeHead) {
    if (params.problem.attention.head_dim > kColumns)
      return launch_sized<kDtype, 2 * kColumns>(queue, params, plan);
  }
  using Traits = DecodeTraits<kDtype, kColumns>;
  const auto kernel = has_aligned_quads(params.problem.rope, kDtype, kDtype)
                          ? &decode<Traits, kDtype>
                          : &decode<Traits, Dtype::kFloat32>;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {static_cast<unsigned>(plan.blocks), Traits::kThreads, kHalfSharedBytes, 1 << plan.split_shift},
         &params);
}

void launch_decode(const Queue& queue, const DecodeProblem& problem, const DecodePlan& plan) {
  const AttentionProblem& attention = problem.attention;
  const DecodeParams params{problem, FastDivisor(plan.head_tiles), FastDivisor(attention.kv_heads),
                            attention.heads / attention.kv_heads, plan.split_shift};
  if (attention.out.dtype == Dtype::kFloat16) return launch_sized<Dtype::kFloat16>(queue, params, plan);
  launch_sized<Dtype::kBfloat16>(queue, params, plan);
}

const Registration kDecodeKernel(
    planned_kernel<DecodeProblem, DecodePlan, plan_gpu_decode, launch_decode>("decode"));

}  // namespace
}  // namespace ridgeline::gpu
