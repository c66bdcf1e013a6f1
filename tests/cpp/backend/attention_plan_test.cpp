// Tests attention's scheduler and plans, with no GPU.
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline {
namespace {

struct RandomCase {
  AttentionProblem problem;
  AttentionTiling tiling;
  std::vector<int32_t> query_starts{0, 0};
  std::vector<int32_t> key_starts{0, 0};
};

Indices indices_of(std::vector<int32_t>& values) {
  return {.data = reinterpret_cast<std::byte*>(values.data())};
}

RandomCase sample_case(std::mt19937& random, bool packed) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto side = [&] { return below(2) == 0 ? kLongestAttentionAxis : below(3) * below(12); };
  RandomCase sampled;
  AttentionProblem& problem = sampled.problem;
  const int packed_heads = 1 + below(3);
  problem = {.sequences = 1 + below(3),
             .kv_heads = 1 + below(2),
             .queries = 1 + below(40),
             .keys = below(40),
             .left = side(),
             .right = side(),
             .aligns_ends = below(2) == 0};
  problem.heads = problem.kv_heads * packed_heads * (1 + below(2));
  sampled.tiling = {
      3 + below(10), 1 + below(10), packed_heads, 1 + below(2) * below(6), !packed && below(2) == 0,
      below(9)};
  if (!packed && !sampled.tiling.pairs && below(2) == 0)
    sampled.tiling.whole_tiles =
        below(AttentionScheduler(problem, sampled.tiling).steps() / sampled.tiling.splits);
  if (!packed) return sampled;
  for (int sequence = 0; sequence <= problem.sequences; ++sequence) {
    sampled.query_starts.push_back(sampled.query_starts.back() + below(3) * below(15));
    sampled.key_starts.push_back(sampled.key_starts.back() + below(3) * below(15));
  }
  problem.sequences += 2;
  problem.queries = ++sampled.query_starts.back();
  problem.keys = sampled.key_starts.back();
  problem.query_starts = indices_of(sampled.query_starts);
  problem.key_starts = indices_of(sampled.key_starts);
  return sampled;
}

// For each batch, head and row of q: the keys that it visits, and each of its splits as -1 - split.
using Visits = std::map<std::array<int, 3>, std::multiset<int>>;

Visits by_definition(const AttentionProblem& problem, int splits) {
  Visits visits;
  for (int index = 0; index < problem.sequences * problem.heads; ++index) {
    const Sequence sequence = problem.sequence(index / problem.heads);
    for (int query = 0; query < sequence.queries; ++query) {
      auto& row = visits[{sequence.batch, index % problem.heads, sequence.first_query + query}];
      for (int split = 0; split < splits; ++split) row.insert(-1 - split);
      const int position = query + (problem.aligns_ends ? sequence.keys - sequence.queries : 0);
      for (int key = 0; key < sequence.keys; ++key) {
        if (key >= position - problem.left && key <= position + problem.right)
          row.insert(sequence.first_key + key);
      }
    }
  }
  return visits;
}

// Visits keys as a kernel does, masking only the blocks outside [clear_begin, clear_end).
void visit_keys(const RandomCase& sampled, const AttentionWork& work, int query, std::multiset<int>& row) {
  for (int split = 0; split < sampled.tiling.splits; ++split) {
    if (work.is_whole || split == work.split) row.insert(-1 - split);
  }
  const auto [begin, end] = work.keys_of(sampled.problem, query);
  for (int key = work.block_begin * sampled.tiling.keys; key < work.block_end * sampled.tiling.keys; ++key) {
    const int block = key / sampled.tiling.keys;
    if ((block < work.clear_begin || block >= work.clear_end) && (key < begin || key >= end)) continue;
    EXPECT_TRUE(work.reaches(key));
    row.insert(work.first_key + key);
  }
}

Visits as_scheduled(const RandomCase& sampled) {
  const AttentionScheduler scheduler(sampled.problem, sampled.tiling);
  Visits visits;
  for (int step = 0; step < scheduler.steps(); ++step) {
    scheduler.for_each_item(sampled.problem, step, [&](const AttentionWork& work) {
      EXPECT_GT(work.queries, 0);
      EXPECT_LT(work.block_begin, work.block_end);
      for (int row = 0; row < sampled.tiling.rows; ++row) {
        const auto [query, head] = scheduler.row_of(work, row);
        if (query >= work.queries) continue;
        EXPECT_EQ(work.kv_head, head / (sampled.problem.heads / sampled.problem.kv_heads));
        EXPECT_EQ(work.is_whole, scheduler.number_of_row(sampled.problem, work, row) >=
                                     scheduler.split_rows(sampled.problem));
        visit_keys(sampled, work, query, visits[{work.batch, head, work.first_query + query}]);
      }
    });
  }
  return visits;
}

TEST(AttentionScheduler, EachQuerySeesEachOfItsKeysOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const RandomCase sampled = sample_case(random, trial % 2 == 0);
    ASSERT_EQ(as_scheduled(sampled), by_definition(sampled.problem, sampled.tiling.splits))
        << "trial " << trial;
  }
}

AttentionProblem dense_problem(int heads, int queries, int keys, int head_dim) {
  const auto matrix = [&](int rows) {
    return Matrix{nullptr, Dtype::kBfloat16, head_dim, 1, {0, int64_t{rows} * head_dim}};
  };
  return {.sequences = 1,
          .heads = heads,
          .kv_heads = heads,
          .queries = queries,
          .keys = keys,
          .head_dim = head_dim,
          .head_dim_v = head_dim,
          .q = matrix(queries),
          .k = matrix(keys),
          .v = matrix(keys),
          .out = matrix(queries)};
}

TEST(AttentionPlan, CausalTilesEndTogether) {
  for (const int heads : {24, 32, 128}) {
    AttentionProblem problem = dense_problem(heads, 4096, 4096, 128);
    problem.right = 0;
    const GpuAttentionPlan plan = plan_gpu_attention(problem, kH100, {});
    const AttentionScheduler scheduler(problem, plan.tiling);
    std::vector<int> blocks(plan.blocks);
    for (int step = 0; step < scheduler.steps(); ++step) {
      scheduler.for_each_item(problem, step, [&](const AttentionWork& work) {
        blocks[step % plan.blocks] += work.block_end - work.block_begin;
      });
    }
    // A pair has 33 blocks.
    EXPECT_LE(std::ranges::max(blocks) - std::reduce(blocks.begin(), blocks.end()) / plan.blocks, 10)
        << heads;
  }
}

// Returns the blocks that the splits' runs visit, in order. A clear block is given as ~block.
std::vector<int> blocks_of_runs(const AttentionProblem& problem, int splits, const TileMask& mask) {
  const AttentionScheduler scheduler(problem, {1, 1, 1, splits});
  std::vector<int> blocks;
  for (int step = 0; step < splits; ++step) {
    scheduler.for_each_item(problem, step, [&](const AttentionWork& work) {
      for (MaskRuns runs(scheduler, work, mask, FastDivisor(blocks_in_granule(problem.keys, 1)));
           !runs.done();) {
        const MaskRuns::Run run = runs.next();
        EXPECT_LT(run.begin, run.end);
        for (int block = run.begin; block < run.end; ++block)
          blocks.push_back(block >= run.clear_begin && block < run.clear_end ? ~block : block);
      }
    });
  }
  return blocks;
}

TEST(MaskRuns, VisitEachShownBlockOnceAndKnowTheClearOnes) {
  std::mt19937_64 random(2);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto granules = [&] {
    const std::array bits{random(), random(), random()};
    return std::array{bits[0], bits[0] | bits[1] | bits[2], ~uint64_t{0}}[below(3)];
  };
  for (int trial = 0; trial < 3000; ++trial) {
    AttentionProblem problem = dense_problem(1, 1, 1 + below(260), 8);
    problem.aligns_ends = below(2) == 0;
    (problem.aligns_ends ? problem.left : problem.right) = below(300);
    TileMask mask{granules(), ~granules()};
    mask.altered |= ~mask.shown;
    std::vector<int> expected;
    for (int key = 0; key < problem.keys; ++key) {
      const uint64_t granule = uint64_t{1} << key / blocks_in_granule(problem.keys, 1);
      const bool in_window =
          problem.aligns_ends ? key >= problem.keys - 1 - problem.left : key <= problem.right;
      if (in_window && (mask.shown & granule) != 0)
        expected.push_back((mask.altered & granule) != 0 ? key : ~key);
    }
    ASSERT_EQ(blocks_of_runs(problem, 1 + below(2) * below(9), mask), expected) << "trial " << trial;
  }
}

TEST(AttentionPlan, AnInvariantPlanHasOneBlockSizeAndNoSplits) {
  for (int head_dim = 8; head_dim <= 512; head_dim += 8) {
    std::set<int> block_sizes;
    for (const int queries : {1, 300, 9000}) {
      for (const int keys : {77, 1000, 30000}) {
        const GpuAttentionPlan plan =
            plan_gpu_attention(dense_problem(2, queries, keys, head_dim), kH100, {.batch_invariant = true});
        ASSERT_NE(plan.tile, GpuAttentionPlan::kFallback);
        EXPECT_EQ(plan.tiling.splits, 1);
        block_sizes.insert(plan.tiling.keys);
      }
    }
    EXPECT_EQ(block_sizes.size(), 1U) << "head size " << head_dim;
  }
}

TEST(AttentionPlan, OnlyFewTilesSplitTheirKeys) {
  EXPECT_GT(plan_gpu_attention(dense_problem(8, 1, 30000, 128), kH100, {}).tiling.splits, 4);
  EXPECT_EQ(plan_gpu_attention(dense_problem(32, 30000, 30000, 128), kH100, {}).workspace_bytes, 0U);
}

}  // namespace
}  // namespace ridgeline
