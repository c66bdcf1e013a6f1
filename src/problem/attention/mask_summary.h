// Summaries of an attention mask, from which a tile skips the keys that the mask hides, and reads the mask
// only where it must. A summary has a fixed size for each row of the mask.
#pragma once

#include <climits>

#include "problem/attention/scheduler.h"

namespace ridgeline {

// The keys are cut into at most this many granules, each a whole number of blocks.
inline constexpr int kMaskGranules = 64;

inline int blocks_in_granule(int keys, int block_keys) {
  return larger(ceil_div(ceil_div(keys, block_keys), kMaskGranules), 1);
}

// Many models hide a key with the lowest finite number, and not with -inf. Such an entry is "faint". It gives
// a probability of exactly 0 in a row that also sees an "ordinary" entry, but a row of faint entries averages
// them.
RL_HOST_DEVICE float greatest_faint_entry(Dtype dtype) {
  return dtype == Dtype::kFloat16 ? -65504.0F : -0x1p100F;
}
inline constexpr float kLeastOrdinaryEntry = -1024;

struct alignas(16) MaskRow {
  enum Flag : uint8_t { kHasFaint = 1, kHasBias = 2 };

  uint64_t shown = 0;    // The granules with an entry that is neither faint nor -inf.
  uint64_t altered = 0;  // The granules with an entry that is not 0.
  // The smallest range that holds every ordinary entry.
  int begin = INT_MAX;
  int end = 0;
  int zeros = 0;
  unsigned flags = 0;

  // Notes that the keys from `first` to `last`, in these granules, all have the entry `added`.
  RL_HOST_DEVICE void note(int first, int last, uint64_t granules, float added, float greatest_faint) {
    if (added != 0) altered |= granules;
    if (added <= greatest_faint) {
      if (added != kNoScore) flags |= kHasFaint;
      return;
    }
    shown |= granules;
    if (added == 0) {
      zeros += last + 1 - first;
    } else {
      flags |= kHasBias;
    }
    if (added >= kLeastOrdinaryEntry) {
      begin = smaller(begin, first);
      end = larger(end, last + 1);
    }
  }

  RL_HOST_DEVICE void join(const MaskRow& other) {
    *this = {shown | other.shown,    altered | other.altered, smaller(begin, other.begin),
             larger(end, other.end), zeros + other.zeros,     flags | other.flags};
  }

  // Whether the row is 0 from `begin` to `end`, and hides every other key.
  RL_HOST_DEVICE bool is_range() const { return (flags & kHasBias) == 0 && zeros == larger(end - begin, 0); }

  // Whether faint entries count as -inf for a query that sees only the keys in `window`.
  RL_HOST_DEVICE bool drowns_faint_entries(AttentionWork::Keys window) const {
    if ((flags & kHasFaint) == 0) return true;
    if (is_range()) return larger(begin, window.begin) < smaller(end, window.end);
    return (begin >= window.begin && begin < window.end) ||
           (begin < end && end > window.begin && end <= window.end);
  }
};

// The summaries of all of a mask's rows. A step is 0 along an axis where the mask is broadcast.
struct MaskRows {
  MaskRow* rows = nullptr;
  int batch_step = 0;
  int head_step = 0;
  int query_step = 0;
  FastDivisor granule_blocks;

  RL_HOST_DEVICE const MaskRow& of(int batch, int head, int query) const {
    return rows[batch * batch_step + head * head_step + query * query_step];
  }
};

// What the rows of one tile have in common.
struct TileMask {
  uint64_t shown = 0;
  uint64_t altered = 0;
  bool has_ranges = true;

  RL_HOST_DEVICE void add(const MaskRow& row, AttentionWork::Keys window) {
    const bool hides = row.drowns_faint_entries(window);
    shown |= hides ? row.shown : ~uint64_t{0};
    altered |= row.altered;
    has_ranges = has_ranges && hides && row.is_range();
  }
};

// Cuts a work item's blocks into runs that the mask shows. Each run has at most one range of blocks that the
// mask leaves alone. The splits share the blocks that are shown, and not all that the window has.
class MaskRuns {
 public:
  struct Run {
    int begin;
    int end;
    int clear_begin;
    int clear_end;
  };

  RL_HOST_DEVICE MaskRuns(const AttentionScheduler& scheduler, const AttentionWork& work,
                          const TileMask& mask, const FastDivisor& granule_blocks)
      : altered_(mask.altered), granule_blocks_(granule_blocks.divisor()) {
    if (work.key_begin >= work.key_end) return;
    const auto [first, before] = granule_blocks.divide(scheduler.blocks_below(work.key_begin));
    const auto [last, in_last] = granule_blocks.divide(scheduler.blocks_below(work.key_end - 1));
    rest_ = mask.shown & (~uint64_t{0} << first) & (~uint64_t{0} >> (kMaskGranules - 1 - last));
    // The window may leave out part of its first and last granules.
    const int head = (rest_ >> first) % 2 != 0 ? before : 0;
    const int tail = (rest_ >> last) % 2 != 0 ? granule_blocks_ - 1 - in_last : 0;
    const auto [each, longer] = scheduler.splits().divide(blocks_in(rest_) - head - tail);
    const auto [passed, skipped] =
        granule_blocks.divide(head + work.split * each + smaller(work.split, longer));
    for (int granule = 0; granule < passed; ++granule) rest_ &= rest_ - 1;
    skipped_ = skipped;
    left_ = each + (work.split < longer ? 1 : 0);
  }

  RL_HOST_DEVICE bool done() const { return left_ == 0; }

  RL_HOST_DEVICE Run next() {
    const uint64_t shown = first_run_of(rest_);
    const uint64_t clear = first_run_of(shown & ~altered_);
    const uint64_t taken = shown & below_first_of(shown & ~altered_ & ~clear);
    const int begin = blocks_in(below_first_of(taken)) + skipped_;
    const int length = smaller(blocks_in(taken) - skipped_, left_);
    const int clear_begin = blocks_in(below_first_of(clear));
    rest_ &= ~taken;
    skipped_ = 0;
    left_ -= length;
    return {begin, begin + length, clear_begin, clear_begin + blocks_in(clear)};
  }

 private:
  // For an empty set, these are all granules.
  RL_HOST_DEVICE static uint64_t below_first_of(uint64_t granules) { return ~granules & (granules - 1); }
  RL_HOST_DEVICE static uint64_t first_run_of(uint64_t granules) {
    return granules & ~(granules + below_first_of(granules) + 1);
  }
  RL_HOST_DEVICE int blocks_in(uint64_t granules) const {
    return __builtin_popcountll(granules) * granule_blocks_;
  }

  uint64_t altered_;
  uint64_t rest_ = 0;  // The shown granules that have not been given out.
  int granule_blocks_;
  int skipped_ =
      0;          // The blocks of the next granule that belong to an earlier split, or lie before the window.
  int left_ = 0;  // The blocks that are still to be given out.
};

}  // namespace ridgeline
