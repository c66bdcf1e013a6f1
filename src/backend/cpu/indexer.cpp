// The indexer's logits on the CPU, in fp32. A task packs a block of keys once, and multiplies a tile of
// queries by it.
#include <algorithm>
#include <vector>

#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/sequences.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "core/error.h"
#include "problem/indexer/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int kTileQueries = 16;
constexpr int kBlockKeys = 512;

struct Scratch {
  std::vector<float> key_rows;
  std::vector<float> key_panels;
  std::vector<float> heads;
  std::vector<float> dots;
};

void check_lengths_and_pages(const IndexerProblem& problem) {
  for (int sequence = 0; sequence < problem.sequences; ++sequence) {
    int end = 0;
    for (int query = 0; query < problem.queries; ++query) {
      if (const int64_t length = problem.ends.at(sequence, query); length < 0 || length > problem.keys)
        fail(Failure::kInvalidValue, "kv_lengths[", sequence, ", ", query, "] is ", length,
             ", but must be from 0 to ", problem.keys);
      end = std::max(end, problem.range_of(sequence, query).end);
    }
    check_pages(problem.paging, sequence, 0, end);
  }
}

// Packs the keys from `first` to `end`, as panels that the micro-kernel reads.
void pack_keys(const IndexerProblem& problem, int sequence, int first, int end, const Microkernel& kernel,
               Scratch& scratch) {
  const int64_t head_dim = problem.head_dim;
  scratch.key_rows.assign(kernel.columns * head_dim, 0.0F);
  scratch.key_panels.resize(round_up(kBlockKeys, kernel.columns) * head_dim);
  for (int panel = first; panel < end; panel += kernel.columns) {
    for (int key = panel; key < std::min(end, panel + kernel.columns); ++key) {
      const KeyPlace place = problem.place_of(sequence, key);
      pack_rows(row_scaled(problem.k, problem.k_scales),
                {{place.batch, 0}, place.row, 0, 1, problem.head_dim},
                scratch.key_rows.data() + (key - panel) * head_dim, 0);
    }
    kernel.transpose(scratch.key_rows.data(), head_dim, problem.head_dim,
                     scratch.key_panels.data() + (panel - first) * head_dim);
  }
}

// Adds one query's logits for the first `keys` packed keys to `logits`.
void score(const IndexerProblem& problem, int sequence, int query, int keys, const Microkernel& kernel,
           Scratch& scratch, float* logits) {
  const int64_t head_dim = problem.head_dim;
  scratch.heads.resize(kernel.max_rows * head_dim);
  scratch.dots.resize(size_t{kBlockKeys} * kernel.max_rows);
  for (int first = 0; first < problem.heads; first += kernel.max_rows) {
    const int heads = std::min(kernel.max_rows, problem.heads - first);
    for (int head = 0; head < heads; ++head)
      pack_rows(row_scaled(problem.q, {}), {{sequence, first + head}, query, 0, 1, problem.head_dim},
                scratch.heads.data() + head * head_dim, 0);
    for (int key = 0; key < keys; key += kernel.columns)
      kernel.multiply({heads, std::min(kernel.columns, keys - key), problem.head_dim, scratch.heads.data(),
                       head_dim, scratch.key_panels.data() + key * head_dim, kernel.columns,
                       scratch.dots.data() + key, kBlockKeys, true});
    for (int head = 0; head < heads; ++head) {
      const float weight = problem.weights.load({sequence, 0}, query, first + head);
      const float* dots = scratch.dots.data() + int64_t{head} * kBlockKeys;
      vectorised([=] {
        for (int key = 0; key < keys; ++key) logits[key] += weight * (dots[key] < 0 ? 0.0F : dots[key]);
      });
    }
  }
}

void run_block(const IndexerProblem& problem, int sequence, int first_query, int first_key,
               const Microkernel& kernel) {
  const int end_query = std::min(problem.queries, first_query + kTileQueries);
  const auto in_block = [&](int query) {
    const auto [begin, end, shift] = problem.range_of(sequence, query);
    return IndexerProblem::Range{std::max(begin, first_key), std::min(end, first_key + kBlockKeys), shift};
  };
  int end_key = first_key;
  for (int query = first_query; query < end_query; ++query) {
    if (const auto [begin, end, shift] = in_block(query); begin < end) end_key = std::max(end_key, end);
  }
  if (end_key == first_key) return;
  thread_local Scratch scratch;
  pack_keys(problem, sequence, first_key, end_key, kernel, scratch);
  for (int query = first_query; query < end_query; ++query) {
    const auto [begin, end, shift] = in_block(query);
    if (begin >= end) continue;
    float logits[kBlockKeys] = {};
    score(problem, sequence, query, end - first_key, kernel, scratch, logits);
    store_row(problem.out, {{sequence, 0}, query, begin - shift, 1, end - begin},
              logits + (begin - first_key));
  }
}

void fill_rest(const IndexerProblem& problem, int sequence, int query) {
  const auto [begin, end, shift] = problem.range_of(sequence, query);
  for (int column = 0; column < problem.columns; ++column) {
    if (column + shift < begin || column + shift >= end)
      problem.out.store({sequence, 0}, query, column, -INFINITY);
  }
}

void indexer_logits(const IndexerProblem& problem, const Context& context) {
  if (problem.paging.present()) check_lengths_and_pages(problem);
  if (problem.fills) {
    parallel_for(int64_t{problem.sequences} * problem.queries, context.threads, [&](int64_t row) {
      fill_rest(problem, static_cast<int>(row / problem.queries), static_cast<int>(row % problem.queries));
    });
  }
  const int64_t tiles = ceil_div(problem.queries, kTileQueries);
  const int64_t blocks = ceil_div(problem.keys, kBlockKeys);
  parallel_for(problem.sequences * tiles * blocks, context.threads, [&](int64_t task) {
    run_block(problem, static_cast<int>(task / blocks / tiles),
              static_cast<int>(task / blocks % tiles) * kTileQueries,
              static_cast<int>(task % blocks) * kBlockKeys, context.kernel);
  });
}

const Registration<IndexerProblem> kIndexer({indexer_logits});

}  // namespace
}  // namespace ridgeline::cpu
