// Lists the tiles and KV splits that can run an attention problem, and ranks them by the cost model.
#include "backend/cuda/plan/attention/gpu_plan.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "backend/cuda/plan/attention/cost_model.h"
#include "core/error.h"

namespace ridgeline {
namespace {

constexpr std::string_view kFallbackName = "fallback";
constexpr std::array kSplits = {2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128};
constexpr int kMostSplitWaves = 16;  // With more waves than this, only a partial last wave is split.
constexpr std::array kLastWaveSplits = {2, 3, 4, 5, 7, 11};

AttentionPath path_for(const AttentionProblem& problem, const Gpu& gpu) {
  if (is_float8(problem.v.dtype)) return AttentionPath::kFp8Cache;
  return gpu.hopper ? AttentionPath::kHopper : AttentionPath::kPortable;
}

bool suits_fp8(const Matrix& values, const Matrix& scales, int columns, bool paged) {
  return values.dtype == Dtype::kFloat8E4m3 && columns % 16 == 0 && has_one_scale_a_head(scales, paged);
}

// The kernel for FP8 caches counts a key's offset in 32 bits, in units of 16 bytes.
bool has_short_offsets(const Matrix& cache, const Paging& paging) {
  return 1.0 * cache.batch_strides.outer * paging.page_count +
             1.0 * cache.row_stride * (1 << paging.page_shift) <
         0x1p36;
}

bool suits_tensor_cores(const AttentionProblem& problem) {
  const auto readable = [&](const AttentionOperand& operand) {
    return tma_addressable(problem.*operand.matrix, operand.rows, operand.columns);
  };
  const auto [q, k, v] = operands_of(problem);
  const Paging& paging = problem.paging;
  if (size_of(problem.out.dtype) != 2 || std::min({problem.keys, problem.head_dim, problem.head_dim_v}) == 0)
    return false;
  if (is_float8(problem.q.dtype))
    return problem.q.dtype == problem.k.dtype && suits_fp8(problem.k, problem.k_scales, k.columns, false) &&
           readable(q) && readable(k);
  // A paged KV cache is too large to repack for one call.
  if (paging.present() && !(readable(k) && readable(v))) return false;
  if (!is_float8(problem.k.dtype) && !is_float8(problem.v.dtype)) return true;
  return suits_fp8(problem.k, problem.k_scales, k.columns, true) && has_short_offsets(problem.k, paging) &&
         suits_fp8(problem.v, problem.v_scales, v.columns, true) && has_short_offsets(problem.v, paging);
}

bool serves(const AttentionTile& tile, const AttentionProblem& problem) {
  // A head of half the size or less is faster in a 16-bit tile of its own.
  const bool has_fp8_scores = tile.kind == AttentionKind::kFp8Scores;
  if (has_fp8_scores != is_float8(problem.q.dtype) ||
      (has_fp8_scores && 2 * problem.head_dim <= tile.head_dim))
    return false;
  return tile.head_dim >= problem.head_dim && tile.head_dim_v >= problem.head_dim_v &&
         (problem.mask.present() ? tile.takes_mask : !tile.needs_mask);
}

// Short rows have few blocks to skip, and a mask that differs from head to head is nearly always a bias.
bool gains_by_summaries(const AttentionProblem& problem) {
  constexpr int kFewestKeys = 256;
  constexpr int kFewestKeysByHead = 1024;
  return problem.mask.present() &&
         problem.keys > (MaskSizes(problem).heads > 1 ? kFewestKeysByHead : kFewestKeys);
}

bool can_store_directly(const AttentionProblem& problem) {
  return problem.head_dim_v % 4 == 0 && tma_addressable(problem.out, problem.queries, problem.head_dim_v);
}

// Merging in a cluster needs all blocks to run at once, with one work item each.
bool fits_clusters(const AttentionProblem& problem, const GpuAttentionPlan& plan, const Gpu& gpu, int steps) {
  const AttentionTile& tile = plan.compiled();
  const int splits = plan.tiling.splits;
  return splits <= kMaxClusterSize &&
         round_up(most_rows(problem, plan.tiling), splits) <= tile.reduction_buffer_parts &&
         steps <= std::min(plan.blocks, gpu.resident_clusters[splits] * splits * tile.blocks_per_sm);
}

// The scheduler must know every tile's length, and the whole tiles store their own results.
bool can_split_last_wave(const AttentionProblem& problem, const GpuAttentionPlan& plan, int steps) {
  return plan.path == AttentionPath::kHopper && plan.compiled().consumers > 1 && !plan.tiling.pairs &&
         !problem.ragged() && !problem.mask.present() && can_store_directly(problem) && steps > plan.blocks &&
         steps % plan.blocks != 0;
}

struct Candidate {
  int tile;
  int rows;
  int splits;
  int whole_tiles = 0;
};

GpuAttentionPlan make_plan(const AttentionProblem& problem, const Gpu& gpu, int sm_limit,
                           Candidate candidate) {
  const AttentionPath path = path_for(problem, gpu);
  const AttentionTile& tile = tiles_of(path)[candidate.tile];
  // TMA cannot step through heads that are broadcast.
  const int packed_heads = problem.q.batch_strides.inner == 0 ? 1 : best_packing(problem, candidate.rows);
  GpuAttentionPlan plan{.tile = candidate.tile,
                        .path = path,
                        .sm_limit = sm_limit,
                        .blocks = sm_limit * (sm_limit < gpu.sm_count ? 1 : tile.blocks_per_sm),
                        .tiling = {candidate.rows, tile.keys, packed_heads, candidate.splits}};
  plan.tiling.whole_tiles = candidate.whole_tiles;
  const int steps = AttentionScheduler(problem, plan.tiling).steps();
  // A mask that differs from query to query is usually causal, and any other loses nothing by pairs.
  const bool summarises = path == AttentionPath::kHopper && gains_by_summaries(problem);
  const bool grows = has_growing_tiles(problem) || (summarises && problem.mask.row_stride != 0);
  plan.tiling.pairs = grows && problem.queries > 2 * plan.tiling.queries() && steps > plan.blocks;
  if (path == AttentionPath::kHopper) plan.tiling.wave = plan.blocks;
  if (candidate.splits > 1 && fits_clusters(problem, plan, gpu, steps)) {
    plan.merge = Merge::kInCluster;
  } else if (candidate.splits > 1 || (path != AttentionPath::kFp8Cache && !can_store_directly(problem))) {
    plan.merge = Merge::kByKernel;
    plan.workspace_bytes = part_count(problem, plan.tiling) * tile.part_bytes();
  }
  for (int i = 0; const AttentionOperand& operand : operands_of(problem)) {
    plan.repacks[i] = !tma_addressable(problem.*operand.matrix, operand.rows, operand.columns);
    if (plan.repacks[i++]) plan.workspace_bytes += operand.copy_in(problem).bytes;
  }
  if (const MaskSizes sizes(problem); summarises)
    plan.mask_rows = sizes.batches * sizes.heads * sizes.queries;
  if (problem.mask.present()) plan.workspace_bytes += mask_workspace_bytes(plan.mask_rows);
  return plan;
}

std::string name_of(const GpuAttentionPlan& plan) {
  const AttentionTile& tile = plan.compiled();
  constexpr std::string_view kKindNames[] = {"flash", "fp8 flash", "wide flash", "fp8 cache"};
  std::string name = concatenate(
      plan.path == AttentionPath::kPortable ? "portable" : kKindNames[static_cast<size_t>(tile.kind)], ' ',
      tile.head_dim, '/', tile.head_dim_v, ' ', tile.rows(), 'x', tile.keys);
  if (tile.needs_mask) name += " masked";
  if (plan.tiling.rows < tile.rows()) name += " low";
  if (plan.tiling.whole_tiles > 0) name += " last wave";
  if (plan.tiling.splits > 1) name += concatenate(" split ", plan.tiling.splits);
  if (plan.merge == Merge::kInCluster) name += " clustered";
  return name;
}

// Returns the tiles with the smallest head_dim that can run the problem.
std::vector<int> serving_tiles(const AttentionProblem& problem, const Gpu& gpu, bool batch_invariant) {
  const std::span table = tiles_of(path_for(problem, gpu));
  std::vector<int> tiles;
  for (int index = 0; index < std::ssize(table); ++index) {
    const AttentionTile& tile = table[index];
    if (serves(tile, problem) && (tiles.empty() || tile.head_dim == table[tiles[0]].head_dim))
      tiles.push_back(index);
  }
  if (!batch_invariant || tiles.empty()) return tiles;
  // The KV block size decides a row's bits, so it must not depend on the lengths. This tile is the best all
  // round.
  return {std::ranges::max(
      tiles, {}, [&](int index) { return std::pair(table[index].consumers == 2, table[index].keys); })};
}

struct Ranked {
  GpuAttentionPlan plan;
  double microseconds;
};

// Returns every legal plan, the fastest first.
std::vector<Ranked> ranked_plans(const AttentionProblem& problem, const Gpu& gpu, const Options& options) {
  if (!suits_tensor_cores(problem)) return {};
  const int sm_limit = usable_sms(gpu, options.num_sms);
  std::vector<Ranked> ranked;
  // Adds a candidate, and returns its number of scheduler steps.
  const auto add = [&](Candidate candidate) {
    const GpuAttentionPlan plan = make_plan(problem, gpu, sm_limit, candidate);
    ranked.push_back({plan, estimate_microseconds(problem, plan, gpu)});
    return AttentionScheduler(problem, plan.tiling).steps();
  };
  for (const int index : serving_tiles(problem, gpu, options.batch_invariant)) {
    const AttentionTile& tile = tiles_of(path_for(problem, gpu))[index];
    int steps = add({index, tile.rows(), 1});
    const GpuAttentionPlan unsplit = ranked.back().plan;
    const int most_splits = options.batch_invariant ? 1 : ceil_div(problem.keys, tile.keys);
    for (const int splits : kLastWaveSplits) {
      if (splits <= most_splits && can_split_last_wave(problem, unsplit, steps))
        add({index, tile.rows(), splits, steps - steps % unsplit.blocks});
    }
    // Where half of the SMs would be idle, also try tiles with only one consumer's rows.
    if (gpu.hopper && tile.consumers == 2 && 2 * steps <= sm_limit &&
        most_rows(problem, unsplit.tiling) > kMmaRows)
      add({index, kMmaRows, 1});
    for (const int splits : kSplits) {
      if (splits > most_splits || steps > kMostSplitWaves * sm_limit) break;
      steps = add({index, tile.rows(), splits});
    }
  }
  // Ties go to the simpler plan.
  std::ranges::sort(ranked, {}, [](const Ranked& entry) {
    return std::tuple(entry.microseconds, entry.plan.tile, entry.plan.tiling.splits, -entry.plan.tiling.rows);
  });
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
  return {{{&AttentionProblem::q, problem.queries, problem.head_dim, {problem.batches(), problem.heads}},
           {&AttentionProblem::k, key_rows, problem.head_dim, kv_sizes},
           {&AttentionProblem::v, key_rows, problem.head_dim_v, kv_sizes}}};
}

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const Gpu& gpu, const Options& options) {
  for (const Ranked& ranked : ranked_plans(problem, gpu, options)) {
    if (options.kernel.empty() || options.kernel == name_of(ranked.plan)) return ranked.plan;
  }
  if (!options.kernel.empty() && options.kernel != kFallbackName)
    fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this attention");
  return {.sm_limit = usable_sms(gpu, options.num_sms)};
}

bool gpu_fuses(const AttentionProblem& problem, const Gpu& gpu, const Options& options) {
  return gpu.hopper && suits_tensor_cores(problem) && !serving_tiles(problem, gpu, false).empty() &&
         (options.kernel.empty() || options.kernel.starts_with("fp8"));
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
