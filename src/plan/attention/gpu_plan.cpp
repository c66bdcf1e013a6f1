#include "plan/attention/gpu_plan.h"

#include <algorithm>

#include "core/error.h"
#include "plan/attention/cost_model.h"

namespace ridgeline {
namespace {

constexpr std::string_view kFallbackName = "fallback";
constexpr std::array kSplits = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128};
constexpr int kMostSplitWaves = 16;  // With more steps than that, the last wave matters little.

bool suits_tensor_cores(const AttentionProblem& problem, const Gpu& gpu) {
  const auto readable = [&](const AttentionOperand& cache) {
    return tma_addressable(problem.*cache.matrix, cache.rows, cache.columns);
  };
  const auto [q, k, v] = operands_of(problem);
  // A whole cache is too much to copy for one call.
  return gpu.hopper && size_of(problem.q.dtype) == 2 &&
         std::min({problem.keys, problem.depth, problem.value_depth}) > 0 &&
         (!problem.paging.present() || (readable(k) && readable(v)));
}

bool serves(const AttentionTile& tile, const AttentionProblem& problem) {
  return tile.depth >= problem.depth && tile.value_depth >= problem.value_depth &&
         (tile.takes_mask || !problem.mask.present());
}

bool can_store_directly(const AttentionProblem& problem) {
  return problem.value_depth % 4 == 0 && tma_addressable(problem.out, problem.queries, problem.value_depth);
}

GpuAttentionPlan make_plan(const AttentionProblem& problem, int sm_limit, int tile_index, int splits) {
  const AttentionTile& tile = kAttentionTiles[tile_index];
  // TMA cannot step through heads that are broadcast.
  const int packed_heads = problem.q.batch_strides.inner == 0 ? 1 : best_packing(problem, kAttentionRows);
  GpuAttentionPlan plan{.tile = tile_index,
                        .sm_limit = sm_limit,
                        .tiling = {kAttentionRows, tile.keys, packed_heads, splits},
                        .merges = splits > 1 || !can_store_directly(problem)};
  plan.tiling.pairs = !problem.packed() && problem.right < problem.keys && problem.left >= problem.keys &&
                      problem.queries > 2 * plan.tiling.queries() &&
                      AttentionScheduler(problem, plan.tiling).steps() > sm_limit;
  for (int i = 0; const AttentionOperand& operand : operands_of(problem)) {
    plan.repacks[i] = !tma_addressable(problem.*operand.matrix, operand.rows, operand.columns);
    if (plan.repacks[i++]) plan.workspace_bytes += operand.copy_in(problem).bytes;
  }
  if (plan.merges)
    plan.workspace_bytes +=
        partial_rows(problem, splits) * (tile.value_depth * sizeof(float) + sizeof(SoftmaxTotal));
  return plan;
}

std::string name_of(const GpuAttentionPlan& plan) {
  const AttentionTile& tile = kAttentionTiles[plan.tile];
  std::string name = concatenate("flash ", tile.depth, '/', tile.value_depth, " by ", tile.keys);
  if (plan.tiling.splits > 1) name += concatenate(" split ", plan.tiling.splits);
  return name;
}

struct Ranked {
  GpuAttentionPlan plan;
  double microseconds;
};

// Those of the smallest head sizes that will do, the fastest first.
std::vector<Ranked> ranked_plans(const AttentionProblem& problem, const Gpu& gpu, const Options& options) {
  const auto* smallest =
      std::ranges::find_if(kAttentionTiles, [&](const auto& tile) { return serves(tile, problem); });
  if (!suits_tensor_cores(problem, gpu) || smallest == kAttentionTiles.end()) return {};
  const int sm_limit = usable_sms(gpu, options.num_sms);
  std::vector<Ranked> ranked;
  for (int index = 0; index < kAttentionTileCount; ++index) {
    const AttentionTile& tile = kAttentionTiles[index];
    if (tile.depth != smallest->depth || tile.value_depth != smallest->value_depth || !serves(tile, problem))
      continue;
    // Blocks and splits decide a row's bits, so they must not follow the lengths.
    if (options.batch_invariant && (ranked.empty() || tile.keys == kAttentionRows)) ranked.clear();
    if (options.batch_invariant && !ranked.empty()) continue;
    for (const int splits : kSplits) {
      const GpuAttentionPlan plan = make_plan(problem, sm_limit, index, splits);
      ranked.push_back({plan, estimate_microseconds(problem, plan, gpu)});
      if (options.batch_invariant || splits >= ceil_div(problem.keys, tile.keys) ||
          AttentionScheduler(problem, plan.tiling).steps() > kMostSplitWaves * sm_limit)
        break;
    }
  }
  std::ranges::stable_sort(ranked, {}, &Ranked::microseconds);
  return ranked;
}

}  // namespace

Repacked AttentionOperand::copy_in(const AttentionProblem& problem) const {
  const Matrix& source = problem.*matrix;
  return repacked_layout({.dtype = source.dtype, .batch_strides = source.batch_strides}, rows, columns,
                         batch_sizes);
}

std::array<AttentionOperand, 3> operands_of(const AttentionProblem& problem) {
  const Paging& paging = problem.paging;
  const int key_rows = paging.present() ? 1 << paging.page_shift : problem.keys;
  const BatchIndex kv_sizes{paging.present() ? paging.page_count : problem.batches(), problem.kv_heads};
  return {{{&AttentionProblem::q, problem.queries, problem.depth, {problem.batches(), problem.heads}},
           {&AttentionProblem::k, key_rows, problem.depth, kv_sizes},
           {&AttentionProblem::v, key_rows, problem.value_depth, kv_sizes}}};
}

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const Gpu& gpu, const Options& options) {
  for (const Ranked& ranked : ranked_plans(problem, gpu, options)) {
    if (options.kernel.empty() || options.kernel == name_of(ranked.plan)) return ranked.plan;
  }
  if (!options.kernel.empty() && options.kernel != kFallbackName)
    fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this attention");
  return {.sm_limit = usable_sms(gpu, options.num_sms)};
}

std::vector<KernelEstimate> gpu_attention_kernels(const AttentionProblem& problem, const Gpu& gpu,
                                                  const Options& options) {
  std::vector<KernelEstimate> kernels;
  for (const Ranked& ranked : ranked_plans(problem, gpu, options))
    kernels.push_back({name_of(ranked.plan), ranked.microseconds});
  kernels.push_back({std::string(kFallbackName)});
  return kernels;
}

}  // namespace ridgeline
