// Launches the kernel that the indexer's plan chose.
#include "backend/cuda/sm90/indexer/indexer.h"
#include "backend/cuda/common/indexer/fallback.h"
#include "backend/cuda/common/runtime/registry.h"

namespace ridgeline::gpu {
namespace {

void launch_indexer(const Queue& queue, const IndexerProblem& problem, const GpuIndexerPlan& plan) {
  if (plan.tile.consumers == 0) return launch_indexer_fallback(queue, problem, plan.sm_limit);
  launch_hopper_indexer(queue, problem, plan);
}

const Registration kIndexerKernel(
    planned_kernel<IndexerProblem, GpuIndexerPlan, plan_gpu_indexer, launch_indexer>({},
                                                                                     gpu_indexer_kernels));

}  // namespace
}  // namespace ridgeline::gpu
