// Flash attention on the CPU: an online softmax over blocks of keys, in fp32, with no full matrix of scores.
#include <algorithm>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "backend/cpu/microkernel.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/sequences.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "problem/attention/mask_summary.h"

namespace ridgeline::cpu {
namespace {

// A task owns a tile of queries and all of its keys. A taller tile reuses each packed block of keys for more
// rows.
constexpr int kMaxTileRows = 384;
constexpr int kMinTileRows = 12;
constexpr int kBlockKeys = 256;
constexpr int kScoreStride = kBlockKeys + 16;  // Keeps neighbouring rows in different cache sets.
// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 1 << 20;

// An infinity or a NaN in v. The packed v has a zero in its place, since a key whose probability is zero must
// contribute nothing.
struct NonFiniteValue {
  int key;
  int column;
  float value;
};

// A buffer of floats that is aligned to cache lines, since vectors that straddle them load at half speed.
class Floats {
 public:
  void resize(size_t count) { lines_.resize(count / kMaxPanelWidth + 1); }
  float* data() { return lines_.data()->values; }

 private:
  struct alignas(64) Line {
    float values[kMaxPanelWidth];
  };
  std::vector<Line> lines_;
};

struct Scratch {
  Floats queries;
  Floats acc;
  std::vector<SoftmaxTotal> stats;
  std::vector<AttentionWork::Keys> visible_keys;  // The keys that each row attends to.
  std::vector<MaskRow> mask_rows;
  Floats key_rows;  // One panel of keys, before it is transposed.
  Floats key_panels;
  Floats values;
  std::vector<NonFiniteValue> non_finite_values;
  Floats scores;  // The scores of as many rows as the micro-kernel takes.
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
        head_dim_(problem.head_dim),
        pitch_(round_up(int64_t{problem.head_dim_v}, kernel.lanes)),
        granule_blocks_(blocks_in_granule(problem.keys, kBlockKeys)) {}

  void run() {
    begin();
    for (int block = work_.block_begin; block < work_.block_end && work_.key_begin < work_.key_end; ++block) {
      const uint64_t granule = uint64_t{1} << block / granule_blocks_;
      if ((mask_.shown & granule) == 0) continue;
      adds_mask_ = !mask_.has_ranges && (mask_.altered & granule) != 0;
      first_key_ = block * kBlockKeys;
      keys_ = std::min(kBlockKeys, work_.key_end - first_key_);
      pack_block();
      for (int row = 0; row < rows_; row += kernel_.max_rows)
        attend(row, std::min(kernel_.max_rows, rows_ - row));
    }
    for (int row = 0; row < rows_; ++row) finish(row);
  }

 private:
  Block block_of(int row, int columns) const {
    const auto [query, head] = scheduler_.row_of(work_, row);
    return {{work_.batch, head}, work_.first_query + query, 0, 1, columns};
  }
  // The keys that a row attends to, counted within the current block.
  AttentionWork::Keys keys_of(int row) const {
    const auto [begin, end] = scratch_.visible_keys[row];
    return {std::clamp(begin - first_key_, 0, keys_), std::clamp(end - first_key_, 0, keys_)};
  }
  int padded_keys() const { return round_up(keys_, kernel_.lanes); }
  float* acc_of(int row) const { return scratch_.acc.data() + row * pitch_; }

  void begin() {
    scratch_.queries.resize(rows_ * head_dim_);
    scratch_.acc.resize(rows_ * pitch_);
    std::fill_n(scratch_.acc.data(), rows_ * pitch_, 0.0F);
    scratch_.stats.assign(rows_, {});
    scratch_.visible_keys.resize(rows_);
    scratch_.key_rows.resize(kernel_.columns * head_dim_);
    scratch_.key_panels.resize(kBlockKeys * head_dim_);
    scratch_.values.resize(kBlockKeys * pitch_);
    scratch_.scores.resize(size_t{kScoreStride} * kernel_.max_rows);
    for (int row = 0; row < rows_; ++row) {
      pack_rows(problem_.q, block_of(row, problem_.head_dim), scratch_.queries.data() + row * head_dim_, 0);
      scratch_.visible_keys[row] = work_.keys_of(problem_, scheduler_.row_of(work_, row).query);
    }
    if (problem_.softcap == 0) scale(scratch_.queries.data(), rows_ * head_dim_, problem_.scale);
    if (problem_.mask.present()) summarise_mask();
  }

  // Only the keys that the tile sees are read. Equal entries are noted together.
  MaskRow summary_of(int row) const {
    const Matrix& mask = problem_.mask;
    const Block coord = block_of(row, 0);
    const std::byte* entries = mask.address(coord.batch, coord.first_row, 0);
    const int64_t step = mask.column_stride * size_of(mask.dtype);
    const auto entry = [&](int key) {
      return AttentionProblem::mask_entry(entries + key * step, mask.dtype);
    };
    const int granule_keys = granule_blocks_ * kBlockKeys;
    MaskRow summary;
    for (int key = work_.key_begin; key < work_.key_end;) {
      const int first = key;
      const int granule = first / granule_keys;
      const int end = std::min(work_.key_end, (granule + 1) * granule_keys);
      const float added = entry(first);
      for (++key; key < end && entry(key) == added;) ++key;
      summary.note(first, key - 1, uint64_t{1} << granule, added, greatest_faint_entry(mask.dtype));
    }
    return summary;
  }

  // Where every row of the mask is a range, it narrows the keys that the row sees, and is not read again.
  void summarise_mask() {
    mask_ = {};
    scratch_.mask_rows.resize(rows_);
    for (int row = 0; row < rows_; ++row) {
      scratch_.mask_rows[row] = summary_of(row);
      mask_.add(scratch_.mask_rows[row], scratch_.visible_keys[row]);
    }
    for (int row = 0; row < rows_ && mask_.has_ranges; ++row) {
      auto& [begin, end] = scratch_.visible_keys[row];
      end = std::min(end, scratch_.mask_rows[row].end);
      begin = std::min(std::max(begin, scratch_.mask_rows[row].begin), end);
    }
  }

  static void scale(float* values, int64_t count, float factor) {
    vectorised([=] {
      for (int64_t i = 0; i < count; ++i) values[i] *= factor;
    });
  }

  // Packs `count` rows of k or v, from the block's key `first`. It writes zeros for keys that the tile does
  // not see, and in the padding between rows.
  void load(const Operand& operand, int first, int count, int columns, float* rows, int64_t pitch) const {
    const int begin = std::clamp(work_.key_begin - first_key_ - first, 0, count);
    const int end = std::clamp(keys_ - first, begin, count);
    if (end - begin < count || columns < pitch) std::fill_n(rows, count * pitch, 0.0F);
    const int contiguous_keys = problem_.paging.present() ? 1 : end - begin;
    for (int key = begin; key < end; key += contiguous_keys) {
      const auto coord =
          problem_.place_of(work_.batch, work_.table_row, work_.first_key + first_key_ + first + key);
      pack_rows(operand, {{coord.batch, work_.kv_head}, coord.row, 0, contiguous_keys, columns},
                rows + key * pitch, pitch);
    }
  }

  void pack_block() {
    for (int key = 0; key < keys_; key += kernel_.columns) {
      load(row_scaled(problem_.k, problem_.k_scales), key, kernel_.columns, problem_.head_dim,
           scratch_.key_rows.data(), head_dim_);
      kernel_.transpose(scratch_.key_rows.data(), head_dim_, problem_.head_dim,
                        scratch_.key_panels.data() + key * head_dim_);
    }
    load(row_scaled(problem_.v, problem_.v_scales), 0, keys_, problem_.head_dim_v, scratch_.values.data(),
         pitch_);
    set_non_finite_values_aside();
  }

  void set_non_finite_values_aside() const {
    scratch_.non_finite_values.clear();
    float* values = scratch_.values.data();
    if (all_finite(values, keys_ * pitch_)) return;
    for (int key = 0; key < keys_; ++key) {
      for (int column = 0; column < problem_.head_dim_v; ++column) {
        if (float& value = values[key * pitch_ + column]; !std::isfinite(value))
          scratch_.non_finite_values.push_back({key, column, std::exchange(value, 0)});
      }
    }
  }

  void attend(int first, int rows) {
    const auto sees_keys = [&](int row) { return keys_of(row).begin < keys_of(row).end; };
    if (std::ranges::none_of(std::views::iota(first, first + rows), sees_keys)) return;
    float* scores = scratch_.scores.data();
    for (int key = 0; key < keys_; key += kernel_.columns) {
      kernel_.multiply({rows, std::min(kernel_.columns, keys_ - key), problem_.head_dim,
                        scratch_.queries.data() + first * head_dim_, head_dim_,
                        scratch_.key_panels.data() + key * head_dim_, kernel_.columns, scores + key,
                        kScoreStride, true});
    }
    for (int row = 0; row < rows; ++row) online_softmax(first + row, scores + int64_t{row} * kScoreStride);
    for (int column = 0; column < problem_.head_dim_v; column += kernel_.columns) {
      kernel_.multiply({rows, std::min(kernel_.columns, problem_.head_dim_v - column), keys_, scores,
                        kScoreStride, scratch_.values.data() + column, pitch_, acc_of(first) + column,
                        pitch_});
    }
    for (const auto& [key, column, value] : scratch_.non_finite_values) {
      for (int row = 0; row < rows; ++row) {
        if (scores[row * kScoreStride + key] != 0) acc_of(first + row)[column] += value;
      }
    }
  }

  void cap_and_mask(int row, float* scores) const {
    const auto [begin, end] = keys_of(row);
    if (problem_.softcap > 0) {
      for (int key = begin; key < end; ++key) scores[key] = problem_.capped_score(scores[key]);
    }
    if (adds_mask_) {
      const Block coord = block_of(row, 0);
      for (int key = begin; key < end; ++key)
        scores[key] = problem_.masked_score(scores[key], coord.batch, static_cast<int>(coord.first_row),
                                            first_key_ + key);
    }
    std::fill(scores, scores + begin, kNoScore);
    std::fill(scores + end, scores + padded_keys(), kNoScore);
  }

  // Turns a row's scores into exp(score - row max), and rescales its accumulators if the row max has grown.
  void online_softmax(int row, float* scores) const {
    cap_and_mask(row, scores);
    SoftmaxTotal& stats = scratch_.stats[row];
    if (const float most = kernel_.max_score(scores, padded_keys()); most > stats.most) {
      const float rescale = share_of<LibraryMath>(stats.most, most);
      scale(acc_of(row), pitch_, rescale);
      stats = {most, stats.sum * rescale};
    }
    stats.sum += kernel_.exponentiate(scores, padded_keys(), pivot_for(stats.most));
  }

  void finish(int row) const {
    const Block coord = block_of(row, problem_.head_dim_v);
    const SoftmaxEnd end = finish_softmax<LibraryMath>(scratch_.stats[row],
                                                       problem_.sink_of(static_cast<int>(coord.batch.inner)));
    for (float& value : std::span(acc_of(row), pitch_)) value = end.result_of(value);
    store_row(problem_.out, coord, acc_of(row));
    if (problem_.log_sum_exp.present())
      problem_.log_sum_exp.store(coord.batch, coord.first_row, 0, end.log_sum_exp);
  }

  const AttentionProblem& problem_;
  const AttentionScheduler& scheduler_;
  const AttentionWork& work_;
  const Microkernel& kernel_;
  Scratch& scratch_;
  const int rows_;
  const int64_t head_dim_;
  const int64_t pitch_;  // The row stride of the accumulators and of the packed v.
  const int granule_blocks_;
  TileMask mask_{.shown = ~uint64_t{0}};
  bool adds_mask_ = false;  // Whether the current block's scores need the mask's entries.
  int first_key_ = 0;
  int keys_ = 0;
};

// Tiles are halved until every thread can have a few.
AttentionTiling choose_tiling(const AttentionProblem& problem, int threads) {
  for (int rows = kMaxTileRows;; rows /= 2) {
    const AttentionTiling tiling{rows, kBlockKeys, best_packing(problem, rows)};
    if (rows <= kMinTileRows || threads == 1 || AttentionScheduler(problem, tiling).steps() >= 2 * threads)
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
