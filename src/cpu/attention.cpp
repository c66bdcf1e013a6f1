#include "cpu/attention.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "cpu/pack.h"
#include "cpu/sequences.h"
#include "cpu/thread_pool.h"
#include "plan/attention/scheduler.h"

namespace ridgeline::cpu {
namespace {

// A task owns a tile and all of its keys. A tall one packs each block of them for more rows.
constexpr int kMostRows = 384;
constexpr int kFewestRows = 12;
constexpr int kKeys = 128;
// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 1 << 20;

// An infinity or a NaN among the values. The panels hold a zero in its place, since a weight of zero must
// silence it.
struct SpecialValue {
  int key;
  int column;
  float value;
};

struct Scratch {
  std::vector<float> queries;
  std::vector<float> sums;
  std::vector<SoftmaxTotal> totals;
  std::vector<float> row;
  std::vector<float> key_panels;
  std::vector<float> value_panels;
  std::vector<SpecialValue> special_values;
  std::vector<float> scores;  // Of as many rows as the micro-kernel takes.
};

class QueryTile {
 public:
  QueryTile(const AttentionProblem& problem, const AttentionScheduler& scheduler, const AttentionWork& work,
            int packed_heads, const Microkernel& kernel, Scratch& scratch)
      : problem_(problem),
        scheduler_(scheduler),
        work_(work),
        kernel_(kernel),
        scratch_(scratch),
        rows_(work.queries * packed_heads),
        depth_(problem.depth),
        pitch_(round_up(int64_t{problem.value_depth}, kernel.columns)) {}

  void run() {
    begin();
    for (int block = work_.block_begin; block < work_.block_end && work_.key_begin < work_.key_end; ++block) {
      first_key_ = block * kKeys;
      keys_ = std::min(kKeys, work_.key_end - first_key_);
      pack_block();
      for (int row = 0; row < rows_; row += kernel_.max_rows)
        attend(row, std::min(kernel_.max_rows, rows_ - row));
    }
    for (int row = 0; row < rows_; ++row) finish(row);
  }

 private:
  Block place_of(int row, int columns) const {
    const auto [query, head] = scheduler_.row_of(work_, row);
    return {{work_.batch, head}, work_.first_query + query, 0, 1, columns};
  }
  // Within the block.
  AttentionWork::Keys keys_of(int row) const {
    const auto [begin, end] = work_.keys_of(problem_, scheduler_.row_of(work_, row).query);
    return {std::clamp(begin - first_key_, 0, keys_), std::clamp(end - first_key_, 0, keys_)};
  }
  int padded_keys() const { return round_up(keys_, kernel_.columns); }
  float* sums_of(int row) const { return scratch_.sums.data() + row * pitch_; }

  void begin() {
    scratch_.queries.resize(rows_ * depth_);
    scratch_.sums.assign(rows_ * pitch_, 0);
    scratch_.totals.assign(rows_, {});
    scratch_.row.resize(std::max(depth_, pitch_));
    scratch_.key_panels.resize(kKeys * depth_);
    scratch_.value_panels.resize(kKeys * pitch_);
    scratch_.scores.resize(size_t{kKeys} * kernel_.max_rows);
    for (int row = 0; row < rows_; ++row)
      pack_rows(problem_.q, place_of(row, problem_.depth), scratch_.queries.data() + row * depth_, 0);
  }

  // Into the scratch row, which is all zeros for a key that the tile does not see.
  const float* load(const Matrix& matrix, int key, int columns) const {
    std::ranges::fill(scratch_.row, 0);
    if (work_.reaches(first_key_ + key)) {
      const auto place = problem_.place_of(work_.batch, work_.table_row, work_.first_key + first_key_ + key);
      pack_rows(matrix, {{place.batch, work_.kv_head}, place.row, 0, 1, columns}, scratch_.row.data(), 0);
    }
    return scratch_.row.data();
  }

  void pack_block() {
    const int64_t width = kernel_.columns;
    scratch_.special_values.clear();
    for (int key = 0; key < padded_keys(); ++key) {
      const float* row = load(problem_.k, key, problem_.depth);
      float* in_panel = scratch_.key_panels.data() + key / width * width * depth_ + key % width;
      for (int64_t i = 0; i < depth_; ++i) in_panel[i * width] = row[i];
      row = load(problem_.v, key, problem_.value_depth);
      set_special_values_aside(key);
      for (int64_t column = 0; column < pitch_; column += width)
        std::copy_n(row + column, width, &scratch_.value_panels[column * kKeys + key * width]);
    }
  }

  void set_special_values_aside(int key) const {
    const auto is_special = [](float value) { return !std::isfinite(value); };
    if (std::ranges::count_if(scratch_.row, is_special) == 0) return;
    for (int column = 0; column < problem_.value_depth; ++column) {
      if (float& value = scratch_.row[column]; is_special(value))
        scratch_.special_values.push_back({key, column, std::exchange(value, 0)});
    }
  }

  void attend(int first, int rows) {
    if (keys_of(first).begin >= keys_of(first + rows - 1).end) return;
    float* scores = scratch_.scores.data();
    std::ranges::fill(scratch_.scores, 0);
    for (int key = 0; key < keys_; key += kernel_.columns) {
      kernel_.multiply(rows, problem_.depth, scratch_.queries.data() + first * depth_, depth_,
                       scratch_.key_panels.data() + key * depth_, scores + key, kKeys);
    }
    for (int row = 0; row < rows; ++row) weigh(first + row, scores + int64_t{row} * kKeys);
    for (int64_t column = 0; column < pitch_; column += kernel_.columns)
      kernel_.multiply(rows, keys_, scores, kKeys, &scratch_.value_panels[column * kKeys],
                       sums_of(first) + column, pitch_);
    for (const auto& [key, column, value] : scratch_.special_values) {
      for (int row = 0; row < rows; ++row) {
        if (scores[row * kKeys + key] != 0) sums_of(first + row)[column] += value;
      }
    }
  }

  void make_scores(int row, float* products) const {
    const auto [begin, end] = keys_of(row);
    if (problem_.softcap > 0) {
      for (int key = begin; key < end; ++key) products[key] = problem_.capped_score(products[key]);
    } else {
      for (int key = begin; key < end; ++key) products[key] *= problem_.scale;
    }
    if (problem_.mask.present()) {
      const Block place = place_of(row, 0);
      for (int key = begin; key < end; ++key)
        products[key] = problem_.masked_score(products[key], place.batch, static_cast<int>(place.first_row),
                                              first_key_ + key);
    }
    std::fill(products, products + begin, kNoScore);
    std::fill(products + end, products + padded_keys(), kNoScore);
  }

  // Turns products into weights under the largest score so far, and brings the row's sums under it too.
  void weigh(int row, float* scores) const {
    make_scores(row, scores);
    SoftmaxTotal& total = scratch_.totals[row];
    if (const float most = kernel_.largest(scores, padded_keys()); most > total.most) {
      const float shrink = share_of<LibraryMath>(total.most, most);
      for (float& sum : std::span(sums_of(row), pitch_)) sum *= shrink;
      total = {most, total.sum * shrink};
    }
    total.sum += kernel_.exponentiate(scores, padded_keys(), pivot_for(total.most));
  }

  void finish(int row) const {
    const Block place = place_of(row, problem_.value_depth);
    const SoftmaxEnd end = finish_softmax<LibraryMath>(scratch_.totals[row],
                                                       problem_.sink_of(static_cast<int>(place.batch.inner)));
    for (float& sum : std::span(sums_of(row), pitch_)) sum = end.result_of(sum);
    store_row(problem_.out, place, sums_of(row));
    if (problem_.log_sum_exp.present())
      problem_.log_sum_exp.store(place.batch, place.first_row, 0, end.log_sum_exp);
  }

  const AttentionProblem& problem_;
  const AttentionScheduler& scheduler_;
  const AttentionWork& work_;
  const Microkernel& kernel_;
  Scratch& scratch_;
  const int rows_;
  const int64_t depth_;
  const int64_t pitch_;  // Of the sums.
  int first_key_ = 0;
  int keys_ = 0;
};

// Tiles are halved until every thread can have a few.
AttentionTiling choose_tiling(const AttentionProblem& problem, int threads) {
  for (int rows = kMostRows;; rows /= 2) {
    const AttentionTiling tiling{rows, kKeys, best_packing(problem, rows)};
    if (rows <= kFewestRows || threads == 1 || AttentionScheduler(problem, tiling).steps() >= 2 * threads)
      return tiling;
  }
}

}  // namespace

void attention(const AttentionProblem& problem, const Microkernel& kernel, int threads) {
  if (problem.paging.present()) check_pages(problem);
  const double work = 1.0 * problem.batches() * problem.heads * problem.queries * (problem.keys + 1.0) *
                      (problem.depth + problem.value_depth);
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
  const AttentionTiling tiling = choose_tiling(problem, threads);
  const AttentionScheduler scheduler(problem, tiling);
  parallel_for(scheduler.steps(), threads, [&](int64_t step) {
    thread_local Scratch scratch;
    scheduler.for_each_item(problem, static_cast<int>(step), [&](const AttentionWork& item) {
      QueryTile(problem, scheduler, item, tiling.packed_heads, kernel, scratch).run();
    });
  });
}

}  // namespace ridgeline::cpu
