#include "backend/cuda/plan/indexer/gpu_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "backend/cuda/plan/gemm/tma_layout.h"
#include "core/error.h"

namespace ridgeline {
namespace {

constexpr int kMostHeads = 64;
constexpr int kMostConsumers = 3;

bool suits_hopper(const IndexerProblem& problem) {
  const Matrix& scales = problem.k_scales;
  const int key_rows = problem.paging.present() ? 1 << problem.paging.page_shift : problem.keys;
  return problem.q.dtype == Dtype::kFloat8E4m3 && problem.k.dtype == Dtype::kFloat8E4m3 &&
         (!scales.present() || scales.dtype == Dtype::kFloat32) &&
         std::min({problem.keys, problem.heads, problem.head_dim}) > 0 && problem.heads <= kMostHeads &&
         problem.head_dim <= kStageKBytes && (!problem.paging.present() || key_rows >= kMmaRows) &&
         std::abs(problem.out.column_stride) < (1 << 28) &&
         (problem.heads == 1 || problem.q.batch_strides.inner != 0) &&
         tma_addressable(problem.q, problem.queries, problem.head_dim) &&
         tma_addressable(problem.k, key_rows, problem.head_dim);
}

// Counts time in blocks of keys. Ranges are known only on the device, so the last step is taken to be longer
// than the others.
int best_splits(const IndexerProblem& problem, const IndexerTile& tile, int sm_limit) {
  constexpr double kStepOverhead = 3;
  const double unevenness = problem.paging.present() ? 0.6 : 0.3;
  const int64_t tiles = int64_t{problem.sequences} * ceil_div(problem.queries, tile.queries());
  const int workers = sm_limit * tile.blocks_per_sm();
  const int blocks = ceil_div(problem.keys, kMmaRows);
  const auto time_of = [&](int splits) {
    return (static_cast<double>(ceil_div(tiles * splits, workers)) + unevenness) *
           (ceil_div(blocks, splits) + kStepOverhead);
  };
  int best = 1;
  for (int splits = 2; splits <= blocks && tiles * (splits - 1) < int64_t{32} * workers;
       splits += 1 + splits / 16) {
    if (time_of(splits) < time_of(best)) best = splits;
  }
  return best;
}

// Returns every legal plan, the best first.
std::vector<GpuIndexerPlan> plans_for(const IndexerProblem& problem, const Gpu& gpu, const Options& options) {
  const int sm_limit = usable_sms(gpu, options.num_sms);
  std::vector<GpuIndexerPlan> plans;
  if (gpu.hopper && suits_hopper(problem)) {
    const auto padded = [](int size) {
      return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(size, 32))));
    };
    for (const int consumers : {1, kMostConsumers}) {
      const IndexerTile tile{consumers, padded(problem.heads), padded(problem.head_dim)};
      plans.push_back({sm_limit, tile, best_splits(problem, tile, sm_limit)});
    }
    if (problem.queries > plans[0].tile.queries()) std::swap(plans[0], plans[1]);
  }
  plans.push_back({sm_limit});
  return plans;
}

std::string name_of(const GpuIndexerPlan& plan) {
  return plan.tile.consumers == 0 ? "fallback" : concatenate("indexer ", plan.tile.queries(), 'x', kMmaRows);
}

}  // namespace

GpuIndexerPlan plan_gpu_indexer(const IndexerProblem& problem, const Gpu& gpu, const Options& options) {
  for (const GpuIndexerPlan& plan : plans_for(problem, gpu, options)) {
    if (options.kernel.empty() || options.kernel == name_of(plan)) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot compute these logits");
}

std::vector<KernelEstimate> gpu_indexer_kernels(const IndexerProblem& problem, const Gpu& gpu,
                                                const Options& options) {
  std::vector<KernelEstimate> kernels;
  for (const GpuIndexerPlan& plan : plans_for(problem, gpu, options)) kernels.push_back({name_of(plan)});
  return kernels;
}

}  // namespace ridgeline
