// Attention's scheduler and plans, with no GPU.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "backend/cuda/plan/attention/gpu_plan.h"

namespace ridgeline {
namespace {

struct Drawn {
  AttentionProblem problem;
  AttentionTiling tiling;
  std::vector<int32_t> query_starts{0, 0};
  std::vector<int32_t> key_starts{0, 0};
};

Indices indices_of(std::vector<int32_t>& values) {
  return {.data = reinterpret_cast<std::byte*>(values.data())};
}

Drawn draw(std::mt19937& random, bool packed) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto side = [&] { return below(2) == 0 ? kLongestAttentionAxis : below(3) * below(12); };
  Drawn drawn;
  AttentionProblem& problem = drawn.problem;
  const int packed_heads = 1 + below(3);
  problem = {.sequences = 1 + below(3),
             .kv_heads = 1 + below(2),
             .queries = 1 + below(40),
             .keys = below(40),
             .left = side(),
             .right = side(),
             .aligns_ends = below(2) == 0};
  problem.heads = problem.kv_heads * packed_heads * (1 + below(2));
  drawn.tiling = {3 + below(10), 1 + below(10), packed_heads, 1 + below(2) * below(6),
                  !packed && below(2) == 0};
  if (!packed) return drawn;
  for (int sequence = 0; sequence <= problem.sequences; ++sequence) {
    drawn.query_starts.push_back(drawn.query_starts.back() + below(3) * below(15));
    drawn.key_starts.push_back(drawn.key_starts.back() + below(3) * below(15));
  }
  problem.sequences += 2;
  problem.queries = ++drawn.query_starts.back();
  problem.keys = drawn.key_starts.back();
  problem.query_starts = indices_of(drawn.query_starts);
  problem.key_starts = indices_of(drawn.key_starts);
  return drawn;
}

// By batch, head and row of q: the keys, and each split as -1 - split.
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

// As a kernel does: it cuts only the blocks that are not clear.
void visit_keys(const Drawn& drawn, const AttentionWork& work, int query, std::multiset<int>& row) {
  row.insert(-1 - work.split);
  const auto [begin, end] = work.keys_of(drawn.problem, query);
  for (int key = work.block_begin * drawn.tiling.keys; key < work.block_end * drawn.tiling.keys; ++key) {
    const int block = key / drawn.tiling.keys;
    if ((block < work.clear_begin || block >= work.clear_end) && (key < begin || key >= end)) continue;
    EXPECT_TRUE(work.reaches(key));
    row.insert(work.first_key + key);
  }
}

Visits as_scheduled(const Drawn& drawn) {
  const AttentionScheduler scheduler(drawn.problem, drawn.tiling);
  Visits visits;
  for (int step = 0; step < scheduler.steps(); ++step) {
    scheduler.for_each_item(drawn.problem, step, [&](const AttentionWork& work) {
      EXPECT_GT(work.queries, 0);
      EXPECT_LT(work.block_begin, work.block_end);
      for (int row = 0; row < drawn.tiling.rows; ++row) {
        const auto [query, head] = scheduler.row_of(work, row);
        if (query >= work.queries) continue;
        EXPECT_EQ(work.kv_head, head / (drawn.problem.heads / drawn.problem.kv_heads));
        visit_keys(drawn, work, query, visits[{work.batch, head, work.first_query + query}]);
      }
    });
  }
  return visits;
}

TEST(AttentionScheduler, EachQuerySeesEachOfItsKeysOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const Drawn drawn = draw(random, trial % 2 == 0);
    ASSERT_EQ(as_scheduled(drawn), by_definition(drawn.problem, drawn.tiling.splits)) << "trial " << trial;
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

TEST(AttentionPlan, CausalStepsAreEquallyLong) {
  AttentionProblem problem = dense_problem(32, 4096, 4096, 128);
  problem.right = 0;
  const AttentionTiling tiling = plan_gpu_attention(problem, kH100, {}).tiling;
  const AttentionScheduler scheduler(problem, tiling);
  std::set<int> lengths;
  for (int step = 0; step < scheduler.steps(); ++step) {
    int blocks = 0;
    scheduler.for_each_item(problem, step,
                            [&](const AttentionWork& work) { blocks += work.block_end - work.block_begin; });
    lengths.insert(blocks);
  }
  EXPECT_LE(*lengths.rbegin() - *lengths.begin(), 1);
}

TEST(AttentionPlan, AnInvariantPlanHasOneBlockSizeAndNoSplits) {
  for (int head_dim = 8; head_dim <= 256; head_dim += 8) {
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
