// The portable GEMM, for any GPU from Ampere on: mma.sync and cp.async. Every warp both loads and multiplies.
#pragma once

#include "backend/cuda/common/gemm/gap.cuh"
#include "backend/cuda/common/gemm/scheduling_warp.cuh"
#include "backend/cuda/sm80/gemm/dense_mainloop.cuh"
#include "backend/cuda/sm80/gemm/epilogue.cuh"
#include "backend/cuda/sm80/gemm/scaled_mainloop.cuh"

namespace ridgeline::gpu::portable {

// Each warp walks the groups anew for every step, which keeps nothing in registers through the mainloop. Past
// the last step it fills the gaps, and returns false.
RL_DEVICE bool find_in_groups(const GemmParams& params, int step, int threads, WorkItem& work) {
  const GroupedScheduler& scheduler = params.grouped;
  bool found = false;
  const GroupedRows rows =
      scheduler.for_each_work_item(SchedulingWarp{}, scheduler.open(scheduler.read(ptx::lane_index())), step,
                                   1, {}, [&](const WorkItem& item) {
                                     work = item;
                                     found = true;
                                     return false;
                                   });
  const GemmProblem& problem = params.problem;
#pragma unroll 1
  for (int trailing = 0; trailing < 2 && !found && problem.groups.fills_gaps; ++trailing) {
    fill_gap(problem.out, problem.epilogue, trailing != 0 ? rows.end : 0,
             trailing != 0 ? problem.m : rows.first, problem.n, false, {blockIdx.x, gridDim.x},
             {threadIdx.x, threads});
  }
  return found;
}

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    portable_gemm(const __grid_constant__ GemmParams params) {
#pragma unroll 1
  for (auto step = static_cast<int>(blockIdx.x);; step += static_cast<int>(gridDim.x)) {
    const auto [tile, split] = params.dense.splits().divide(step);
    WorkItem work{};
    if (Traits::kLoadKind != LoadKind::kWindows && params.problem.groups.present()) {
      if (!find_in_groups(params, step, Traits::kThreads, work)) return;
    } else {
      if (tile >= params.dense.step_count()) return;
      work = params.dense.work_at(tile, {0, 0, split});
    }
    __syncthreads();
    typename Traits::Accumulators acc = {};
    if constexpr (Traits::kTableBlocks > 0) {
      scaled_mainloop<Traits>(params, work, acc);
    } else {
      dense_mainloop<Traits>(params, work, acc);
    }
    ptx::wait_for_copied_words();
    __syncthreads();
    write_tile<Traits>(params, work, split, acc);
  }
}

template <class TileTag, Dtype kDtype, LoadKind kLoadKind>
const void* instance() {
  return reinterpret_cast<const void*>(&portable_gemm<GemmTraits<TileTag, kDtype, kLoadKind>>);
}

template <class TileTag, Dtype kDtype>
const void* kernel_for(LoadKind load_kind) {
  if constexpr (TileTag::kTile.scaled()) {
    if (load_kind == LoadKind::kFp8B) return instance<TileTag, kDtype, LoadKind::kFp8B>();
    if (load_kind == LoadKind::kFp4B) return instance<TileTag, kDtype, LoadKind::kFp4B>();
    if (load_kind == LoadKind::kInt8B) return instance<TileTag, kDtype, LoadKind::kInt8B>();
    if (load_kind == LoadKind::kInt4B) return instance<TileTag, kDtype, LoadKind::kInt4B>();
  } else {
    if (load_kind == LoadKind::kWindows) return instance<TileTag, kDtype, LoadKind::kWindows>();
    if constexpr (size_of(kDtype) == 2) {
      if (load_kind == LoadKind::kTransposedB) return instance<TileTag, kDtype, LoadKind::kTransposedB>();
    }
  }
  return instance<TileTag, kDtype, LoadKind::kRows>();
}

template <class TileTag>
const void* gemm_kernel(Dtype dtype, LoadKind load_kind) {
  if constexpr (!TileTag::kTile.scaled()) {
    if (dtype == Dtype::kFloat32) return kernel_for<TileTag, Dtype::kFloat32>(load_kind);
  }
  return dtype == Dtype::kFloat16 ? kernel_for<TileTag, Dtype::kFloat16>(load_kind)
                                  : kernel_for<TileTag, Dtype::kBfloat16>(load_kind);
}

}  // namespace ridgeline::gpu::portable
