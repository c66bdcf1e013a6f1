// The attention tile scheduler, shared by every back end. It cuts the queries into tiles, and lists the
// blocks of keys that each tile attends to.
#pragma once

#include "problem/attention/problem.h"

namespace ridgeline {

struct AttentionTiling {
  int rows;  // The rows in a tile of queries.
  int keys;  // The keys in a block.
  // GQA packing: a tile's rows are this many heads of one query, then of the next query. These heads all
  // share one KV head.
  int packed_heads = 1;
  int splits = 1;  // Split-KV: a tile's key blocks are divided among this many work items.
  // If set, a step is an early tile and the matching late one, so that causal steps are equally long.
  bool pairs = false;
  // How many steps run at once, if steps go round robin to persistent workers. It lets pairs end together.
  int wave = 0;
  // This many tiles come first and are not split, so that only a partial last wave is. It must be 0 for pairs
  // and for packed sequences.
  int whole_tiles = 0;

  constexpr int queries() const { return rows / packed_heads; }
};

// Returns the number of heads to pack that leaves the fewest tiles. Ties go to the larger number.
inline int best_packing(const AttentionProblem& problem, int rows) {
  const int sharing = problem.heads / problem.kv_heads;
  const int queries =
      problem.packed() ? ceil_div(problem.queries, larger(problem.sequences - 2, 1)) : problem.queries;
  const auto tiles = [&](int heads) { return int64_t{ceil_div(queries, rows / heads)} * (sharing / heads); };
  int best = 1;
  for (int heads = 2; heads <= smaller(sharing, rows); ++heads) {
    if (sharing % heads == 0 && tiles(heads) <= tiles(best)) best = heads;
  }
  return best;
}

// A work item: one tile of queries, and its split of the key blocks.
struct alignas(16) AttentionWork {
  int batch;
  int table_row;
  int first_head;
  int kv_head;
  int first_query;  // A row of q's matrix.
  int queries;
  int position;   // The position of the first query among the sequence's keys.
  int first_key;  // The row of k's matrix that holds the sequence's first key.
  // Each key in this range is visible to some query of the tile.
  int key_begin;
  int key_end;
  // The range of key blocks to visit. It is never empty, even if no key is visible.
  int block_begin;
  int block_end;
  // The blocks in this range need no causal or window mask: every query of the tile sees all their keys.
  int clear_begin;
  int clear_end;
  int split;
  // A mask with holes cuts a tile's blocks into several runs, and each run is a work item.
  bool continues_tile;
  bool leaves_tile_open;
  bool mask_has_ranges;  // Each of the tile's rows of the mask shows one range of keys, and adds nothing.
  bool is_whole;         // It is one of the tiling's `whole_tiles`.

  struct Keys {
    int begin;
    int end;
  };
  RL_HOST_DEVICE Keys keys_of(const AttentionProblem& problem, int query) const {
    return {position + query - problem.left, smaller(position + query + problem.right + 1, key_end)};
  }
  RL_HOST_DEVICE bool reaches(int key) const { return key >= key_begin && key < key_end; }
};

class AttentionScheduler {
 public:
  AttentionScheduler() = default;

  AttentionScheduler(const AttentionProblem& problem, const AttentionTiling& tiling)
      : packed_heads_(tiling.packed_heads),
        tile_queries_(tiling.queries()),
        block_keys_(tiling.keys),
        splits_(tiling.splits),
        head_groups_(problem.heads / tiling.packed_heads),
        sharing_heads_(problem.heads / problem.kv_heads),
        last_sequence_(problem.sequences - 1),
        whole_tiles_(tiling.whole_tiles),
        pairs_(tiling.pairs) {
    const int tiles = ceil_div(problem.queries, tiling.queries());
    const int slots = problem.packed() ? problem.queries / tiling.queries() + problem.sequences
                                       : (pairs_ ? ceil_div(tiles, 2) : tiles);
    slots_ = FastDivisor(slots);
    matrices_ = problem.batches() * head_groups_.divisor();
    steps_ = whole_tiles_ + (matrices_ * slots - whole_tiles_) * tiling.splits;
    paired_steps_ = steps_;
    if (pairs_ && tiling.splits == 1 && tiling.wave > 0 && steps_ % tiling.wave != 0)
      plan_tail(tiles, tiling.wave);
  }

  RL_HOST_DEVICE int steps() const { return steps_; }
  RL_HOST_DEVICE const FastDivisor& splits() const { return splits_; }
  RL_HOST_DEVICE int rows_of(const AttentionWork& work) const {
    return work.queries * packed_heads_.divisor();
  }
  // This is for prefetching. It is not valid for packed sequences, and only a guess in the tail.
  RL_HOST_DEVICE int sequence_of(int step) const {
    return smaller(dense_slot(splits_.divide(step).quotient).sequence, last_sequence_);
  }

  // Returns what a step's first item would be if its sequence had `keys` keys. Not valid for packed
  // sequences.
  RL_HOST_DEVICE AttentionWork supposed_item(const AttentionProblem& problem, int step, int keys) const {
    const auto [rest, split] = splits_.divide(step);
    const Slot slot = dense_slot(rest);
    const int last_tile = tile_queries_.divide(problem.queries - 1).quotient;
    return work_at(problem, {slot.sequence, slot.sequence, 0, problem.queries, 0, keys}, slot.head_group,
                   last_tile - slot.index, split, false);
  }

  RL_HOST_DEVICE int blocks_below(int key) const { return block_keys_.divide(larger(key, 0)).quotient; }
  RL_HOST_DEVICE int blocks_touching(int key) const { return blocks_below(key + block_keys_.divisor() - 1); }

  struct Row {
    int query;  // Counted from the tile's first query.
    int head;
  };
  RL_HOST_DEVICE Row row_of(const AttentionWork& work, int row) const {
    const auto [query, head] = packed_heads_.divide(row);
    return {query, work.first_head + head};
  }

  // Numbers the result's rows so that those of a tile are consecutive.
  RL_HOST_DEVICE int number_of_row(const AttentionProblem& problem, const AttentionWork& work,
                                   int row) const {
    return (work.batch * problem.heads + work.first_head) * problem.queries +
           work.first_query * packed_heads_.divisor() + row;
  }
  // The rows of the tiles that are not whole are the first so many, by that numbering.
  int split_rows(const AttentionProblem& problem) const {
    const auto [matrices, tiles] = slots_.divide(matrices_ * slots_.divisor() - whole_tiles_);
    return (matrices * problem.queries + tiles * tile_queries_.divisor()) * packed_heads_.divisor();
  }

  // Calls visit(work) for each of a step's work items, of which there are at most two. Neighbouring steps
  // share their keys, or are equally long. Late tiles come first, since they are the longest under a causal
  // mask.
  template <class Visit>
  RL_HOST_DEVICE void for_each_item(const AttentionProblem& problem, int step, Visit&& visit) const {
    const auto [rest, split] = splits_.divide(larger(step - whole_tiles_, 0));
    const bool in_tail = step >= paired_steps_;
    const Slot slot = in_tail            ? tail_slot(step - paired_steps_)
                      : problem.packed() ? packed_slot(problem, rest)
                                         : dense_slot(smaller(step, whole_tiles_) + rest);
    const Sequence sequence = problem.sequence(slot.sequence);
    const int tiles = tile_queries_.divide(sequence.queries + tile_queries_.divisor() - 1).quotient;
    for (int tile = tiles - 1 - slot.index; tile >= 0;
         tile = pairs_ && !in_tail && tile > slot.index ? slot.index : -1)
      visit(work_at(problem, sequence, slot.head_group, tile, split, step < whole_tiles_));
  }

 private:
  struct Slot {
    int sequence;
    int head_group;
    int index;
  };

  // A last wave of pairs that is not full would leave workers idle for a whole pair. So it and the wave
  // before it are the tail, whose steps are single tiles.
  void plan_tail(int tiles, int wave) {
    const int slots = slots_.divisor();
    paired_steps_ = larger(steps_ / wave - 1, 0) * wave;
    first_tail_matrix_ = paired_steps_ / slots;
    tail_matrices_ = FastDivisor(steps_ / slots - first_tail_matrix_);
    tiles_ = tiles;
    wave_ = FastDivisor(wave);
    steps_ = paired_steps_ + round_up(tail_matrices_.divisor() * tiles, wave);
  }

  // The tail's tiles are dealt from the longest to the shortest, and every other wave runs backwards. A slot
  // past the last tile has no work.
  RL_HOST_DEVICE Slot tail_slot(int number) const {
    const auto [wave, place] = wave_.divide(number);
    const auto [index, in_tail] =
        tail_matrices_.divide(wave % 2 == 0 ? number : number + wave_.divisor() - 1 - 2 * place);
    const int matrix = first_tail_matrix_ + in_tail;
    const auto [sequence, head_group] = head_groups_.divide(matrix);
    const bool was_paired = matrix * slots_.divisor() + smaller(index, tiles_ - 1 - index) < paired_steps_;
    return {sequence, head_group, was_paired ? tiles_ : index};
  }

  // With whole tiles the matrices run backwards, like each one's tiles, so that the first rows come last.
  RL_HOST_DEVICE Slot dense_slot(int number) const {
    const auto [matrix, index] = slots_.divide(number);
    const auto [sequence, head_group] =
        head_groups_.divide(whole_tiles_ > 0 ? matrices_ - 1 - matrix : matrix);
    return {sequence, head_group, index};
  }

  // A packed sequence's first slot follows from its first row alone, so no prefix sum of tile counts is
  // needed. A sequence has a slot for each of its tiles, and at most one to spare.
  RL_HOST_DEVICE Slot packed_slot(const AttentionProblem& problem, int number) const {
    const auto [slot, head_group] = head_groups_.divide(number);
    const auto first_slot = [&](int sequence) {
      return tile_queries_.divide(AttentionProblem::start_of(problem.query_starts, sequence)).quotient +
             sequence;
    };
    int sequence = 0;
    for (int end = problem.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (first_slot(middle) <= slot) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    return {sequence, head_group, slot - first_slot(sequence)};
  }

  RL_HOST_DEVICE AttentionWork work_at(const AttentionProblem& problem, const Sequence& sequence,
                                       int head_group, int tile, int split, bool is_whole) const {
    const int first_head = head_group * packed_heads_.divisor();
    const int earlier = tile * tile_queries_.divisor();
    const int queries = smaller(sequence.queries - earlier, tile_queries_.divisor());
    const int position = earlier + (problem.aligns_ends ? sequence.keys - sequence.queries : 0);
    AttentionWork work{.batch = sequence.batch,
                       .table_row = sequence.table_row,
                       .first_head = first_head,
                       .kv_head = sharing_heads_.divide(first_head).quotient,
                       .first_query = sequence.first_query + earlier,
                       .queries = queries,
                       .position = position,
                       .first_key = sequence.first_key,
                       .block_end = 1,
                       .split = split,
                       .is_whole = is_whole};
    const int key_begin = larger(position - problem.left, 0);
    const int key_end = smaller(position + queries + problem.right, sequence.keys);
    const int first_block = blocks_below(key_begin);
    const int blocks = key_begin < key_end ? blocks_touching(key_end) - first_block : 0;
    const auto [each, longer] = is_whole ? FastDivisor::Result{blocks, 0} : splits_.divide(blocks);
    if (each == 0 && split >= longer) return work;
    work.key_begin = key_begin;
    work.key_end = key_end;
    work.block_begin = first_block + split * each + smaller(split, longer);
    work.block_end = work.block_begin + each + (split < longer ? 1 : 0);
    work.clear_begin = blocks_touching(position + queries - 1 - problem.left);
    work.clear_end = blocks_below(smaller(position + problem.right + 1, key_end));
    return work;
  }

  FastDivisor packed_heads_;
  FastDivisor tile_queries_;
  FastDivisor block_keys_;
  FastDivisor splits_;
  FastDivisor head_groups_;
  FastDivisor sharing_heads_;
  FastDivisor slots_;
  FastDivisor wave_;
  FastDivisor tail_matrices_;
  int first_tail_matrix_ = 0;
  int tiles_ = 0;
  int paired_steps_ = 0;
  int steps_ = 0;
  int matrices_ = 0;
  int last_sequence_ = 0;
  int whole_tiles_ = 0;
  bool pairs_ = false;
};

}  // namespace ridgeline
