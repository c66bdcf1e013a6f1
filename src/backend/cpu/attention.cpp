// Attention on the CPU, block by block in fp32, with no matrix of scores.
#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "backend/cpu/microkernel.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/sequences.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "problem/attention/problem.h"
#include "problem/attention/scheduler.h"

namespace ridgeline::cpu {
namespace {

// A task owns a tile and all of its keys. A tall one packs each block of them for more rows.
constexpr int kMostRows = 384;
constexpr int kFewestRows = 12;
constexpr int kKeys = 256;
constexpr int kScoreStride = kKeys + 16;  // Keeps neighbouring rows in different cache sets.
// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 1 << 20;

// An infinity or a NaN among the values. The packed values hold a zero in its place, since a weight of zero
// must silence it.
struct SpecialValue {
  int key;
  int column;
  float value;
};

// Vectors that straddle cache lines load at half speed.
class Floats {
 public:
  void resize(size_t count) { lines_.resize(count / kWidestPanel + 1); }
  float* data() { return lines_.data()->values; }

 private:
  struct alignas(64) Line {
    float values[kWidestPanel];
  };
  std::vector<Line> lines_;
};

struct Scratch {
  Floats queries;
  Floats sums;
  std::vector<SoftmaxTotal> totals;
  std::vector<AttentionWork::Keys> seen;  // By each row.
  Floats key_rows;                        // Of one panel.
  Floats key_panels;
  Floats values;
  std::vector<SpecialValue> special_values;
  Floats scores;  // Of as many rows as the micro-kernel takes.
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
        depth_(problem.head_dim),
        pitch_(round_up(int64_t{problem.head_dim_v}, kernel.lanes)) {}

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
    const auto [begin, end] = scratch_.seen[row];
    return {std::clamp(begin - first_key_, 0, keys_), std::clamp(end - first_key_, 0, keys_)};
  }
  int padded_keys() const { return round_up(keys_, kernel_.lanes); }
  float* sums_of(int row) const { return scratch_.sums.data() + row * pitch_; }

  void begin() {
    scratch_.queries.resize(rows_ * depth_);
    scratch_.sums.resize(rows_ * pitch_);
    std::fill_n(scratch_.sums.data(), rows_ * pitch_, 0.0F);
    scratch_.totals.assign(rows_, {});
    scratch_.seen.resize(rows_);
    scratch_.key_rows.resize(kernel_.columns * depth_);
    scratch_.key_panels.resize(kKeys * depth_);
    scratch_.values.resize(kKeys * pitch_);
    scratch_.scores.resize(size_t{kScoreStride} * kernel_.max_rows);
    for (int row = 0; row < rows_; ++row) {
      pack_rows(problem_.q, place_of(row, problem_.head_dim), scratch_.queries.data() + row * depth_, 0);
      scratch_.seen[row] = work_.keys_of(problem_, scheduler_.row_of(work_, row).query);
    }
    if (problem_.softcap == 0) scale(scratch_.queries.data(), rows_ * depth_, problem_.scale);
  }

  static void scale(float* values, int64_t count, float factor) {
    vectorised([=] {
      for (int64_t i = 0; i < count; ++i) values[i] *= factor;
    });
  }

  // The block's keys from `first`, with zeros for those that the tile does not see, and between the rows.
  void load(const Matrix& matrix, int first, int count, int columns, float* rows, int64_t pitch) const {
    const int begin = std::clamp(work_.key_begin - first_key_ - first, 0, count);
    const int end = std::clamp(keys_ - first, begin, count);
    if (end - begin < count || columns < pitch) std::fill_n(rows, count * pitch, 0.0F);
    const int run = problem_.paging.present() ? 1 : end - begin;
    for (int key = begin; key < end; key += run) {
      const auto place =
          problem_.place_of(work_.batch, work_.table_row, work_.first_key + first_key_ + first + key);
      pack_rows(matrix, {{place.batch, work_.kv_head}, place.row, 0, run, columns}, rows + key * pitch,
                pitch);
    }
  }

  void pack_block() {
    for (int key = 0; key < keys_; key += kernel_.columns) {
      load(problem_.k, key, kernel_.columns, problem_.head_dim, scratch_.key_rows.data(), depth_);
      kernel_.transpose(scratch_.key_rows.data(), depth_, problem_.head_dim,
                        scratch_.key_panels.data() + key * depth_);
    }
    load(problem_.v, 0, keys_, problem_.head_dim_v, scratch_.values.data(), pitch_);
    set_special_values_aside();
  }

  void set_special_values_aside() const {
    scratch_.special_values.clear();
    float* values = scratch_.values.data();
    if (all_finite(values, keys_ * pitch_)) return;
    for (int key = 0; key < keys_; ++key) {
      for (int column = 0; column < problem_.head_dim_v; ++column) {
        if (float& value = values[key * pitch_ + column]; !std::isfinite(value))
          scratch_.special_values.push_back({key, column, std::exchange(value, 0)});
      }
    }
  }

  void attend(int first, int rows) {
    if (keys_of(first).begin >= keys_of(first + rows - 1).end) return;
    float* scores = scratch_.scores.data();
    for (int key = 0; key < keys_; key += kernel_.columns) {
      kernel_.multiply({rows, std::min(kernel_.columns, keys_ - key), problem_.head_dim,
                        scratch_.queries.data() + first * depth_, depth_,
                        scratch_.key_panels.data() + key * depth_, kernel_.columns, scores + key,
                        kScoreStride, true});
    }
    for (int row = 0; row < rows; ++row) weigh(first + row, scores + int64_t{row} * kScoreStride);
    for (int column = 0; column < problem_.head_dim_v; column += kernel_.columns) {
      kernel_.multiply({rows, std::min(kernel_.columns, problem_.head_dim_v - column), keys_, scores,
                        kScoreStride, scratch_.values.data() + column, pitch_, sums_of(first) + column,
                        pitch_});
    }
    for (const auto& [key, column, value] : scratch_.special_values) {
      for (int row = 0; row < rows; ++row) {
        if (scores[row * kScoreStride + key] != 0) sums_of(first + row)[column] += value;
      }
    }
  }

  void make_scores(int row, float* products) const {
    const auto [begin, end] = keys_of(row);
    if (problem_.softcap > 0) {
      for (int key = begin; key < end; ++key) products[key] = problem_.capped_score(products[key]);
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
      scale(sums_of(row), pitch_, shrink);
      total = {most, total.sum * shrink};
    }
    total.sum += kernel_.exponentiate(scores, padded_keys(), pivot_for(total.most));
  }

  void finish(int row) const {
    const Block place = place_of(row, problem_.head_dim_v);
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

void attention(const AttentionProblem& problem, const Context& context) {
  if (problem.paging.present()) check_pages(problem);
  const double work = 1.0 * problem.batches() * problem.heads * problem.queries * (problem.keys + 1.0) *
                      (problem.head_dim + problem.head_dim_v);
  const int threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, context.threads));
  const AttentionTiling tiling = choose_tiling(problem, threads);
  const AttentionScheduler scheduler(problem, tiling);
  parallel_for(scheduler.steps(), threads, [&](int64_t step) {
    thread_local Scratch scratch;
    scheduler.for_each_item(problem, static_cast<int>(step), [&](const AttentionWork& item) {
      QueryTile(problem, scheduler, item, tiling.packed_heads, context.kernel, scratch).run();
    });
  });
}

const Registration<AttentionProblem> kAttention({attention});

}  // namespace
}  // namespace ridgeline::cpu
