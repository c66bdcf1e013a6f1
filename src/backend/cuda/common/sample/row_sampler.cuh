// One block's sampling of a row. The segments' summaries let it pass over those that hold nothing above the
// threshold, which with a model's logits are nearly all.
#pragma once

#include "backend/cuda/common/sample/segments.cuh"

namespace ridgeline::gpu {

inline constexpr int kSamplerThreads = 1 << (kSelectionBits - 1);  // Each thread has two bins.
inline constexpr int kSamplerWarps = kSamplerThreads / kWarpSize;
static_assert(kSamplerWarps == kWarpSize);

struct SamplerScratch {
  alignas(8) uint32_t bins[2 * kSamplerThreads];
  uint32_t by_warp[kSamplerWarps];
};

// The whole block must call each function.
class RowSampler {
 public:
  RL_DEVICE RowSampler(const SampleParams& params, int64_t row, SamplerScratch& scratch)
      : problem_(params.problem),
        row_(row),
        summaries_(params.summaries + row * problem_.segments()),
        scratch_(scratch),
        rules_(problem_.rules_of(row)) {}

  RL_DEVICE int sample() {
    Leader highest;
    for_own_summaries([&](int segment, SegmentSummary summary) { highest.offer(summary.most, segment); });
    highest = over_block(highest);
    most_ = value_of_key(highest.key);
    if (rules_.is_greedy(most_))
      return best_token(highest.index, [](int /*token*/, float logit) { return logit; });

    lowest_ = problem_.key_of(-INFINITY);
    if (rules_.cuts_by_count(problem_.vocabulary))
      raise_threshold(static_cast<uint32_t>(rules_.top_k), true, [](float) { return 1U; });
    if (rules_.cuts_by_mass()) {
      const float unit = kWholeMass / total_weight();
      raise_threshold(rules_.wanted_mass(), !is_cut(),
                      [&](float logit) { return static_cast<uint32_t>(rintf(weight(logit) * unit)); });
    }
    const WordPair key = problem_.stream.current_key();
    Leader fastest;
    for_segment_weights(true, [&](int segment, float sum) {
      fastest.offer(problem_.speed(key, row_, ~segment, sum), segment);
    });
    return best_token(over_block(fastest).index, [&](int token, float logit) {
      return problem_.speed(key, row_, token, kept_weight(logit, true));
    });
  }

 private:
  // The first index with the highest value.
  struct Leader {
    uint32_t key = 0;
    int index = 0;

    RL_DEVICE void offer(float value, int its_index) {
      if (ordered_key(value) > key) *this = {ordered_key(value), its_index};
    }
  };

  RL_DEVICE bool is_cut() const { return lowest_ > problem_.key_of(-INFINITY); }
  RL_DEVICE float weight(float logit) const { return rules_.weight<ptx::FastMath>(logit, most_); }
  RL_DEVICE float kept_weight(float logit, bool with_min_p) const {
    return problem_.key_of(logit) >= lowest_ && (!with_min_p || rules_.is_likely_enough(weight(logit)))
               ? weight(logit)
               : 0;
  }

  // Gives lane w the value of warp w's last lane.
  RL_DEVICE uint32_t of_each_warp(uint32_t value) const {
    __syncthreads();
    if (ptx::lane_index() == kWarpSize - 1) scratch_.by_warp[warp_] = value;
    __syncthreads();
    return scratch_.by_warp[ptx::lane_index()];
  }
  RL_DEVICE uint32_t block_maximum(uint32_t value) const {
    return __reduce_max_sync(~0U, of_each_warp(__reduce_max_sync(~0U, value)));
  }

  RL_DEVICE Leader over_block(Leader own) const {
    const uint32_t key = block_maximum(own.key);
    return {key, static_cast<int>(~block_maximum(own.key == key ? ~static_cast<uint32_t>(own.index) : 0))};
  }

  // Each of the first threads takes one of the segment's tokens.
  template <class Value>
  RL_DEVICE int best_token(int segment, Value&& value_of) const {
    const int token = segment * kSegmentLogits + static_cast<int>(threadIdx.x);
    Leader own;
    if (threadIdx.x < kSegmentLogits && token < problem_.vocabulary)
      own.offer(value_of(token, nan_as_lowest(problem_.logits.load({}, row_, token))), token);
    return over_block(own).index;
  }

  template <class Visit>
  RL_DEVICE void for_own_summaries(Visit&& visit) const {
    for (auto segment = static_cast<int>(threadIdx.x); segment < problem_.segments();
         segment += kSamplerThreads)
      visit(segment, summaries_[segment]);
  }

  // Neighbouring segments go to different warps. The whole warp calls visit(segment, logits).
  template <class Visit>
  RL_DEVICE void for_segments_reaching(uint32_t key, Visit&& visit) const {
#pragma unroll 1
    for (int first = warp_; first < problem_.segments(); first += kSamplerThreads) {
      const int own = first + ptx::lane_index() * kSamplerWarps;
      uint32_t lanes =
          __ballot_sync(~0U, own < problem_.segments() && problem_.key_of(summaries_[own].most) >= key);
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1) {
        const int segment = first + (__ffs(static_cast<int>(lanes)) - 1) * kSamplerWarps;
        visit(segment, SegmentLogits(problem_, row_, segment));
      }
    }
  }

  // One thread calls visit(segment, the weight of its kept tokens), for each segment that may have any.
  template <class Visit>
  RL_DEVICE void for_segment_weights(bool with_min_p, Visit&& visit) const {
    if (!is_cut() && !(with_min_p && rules_.min_p > 0)) {
      return for_own_summaries([&](int segment, SegmentSummary summary) {
        if (summary.most > -INFINITY) visit(segment, summary.weight * weight(summary.most));
      });
    }
    // The lanes take turns, and visit together at the end.
    int count = 0;
    int own_segment = -1;
    float own_sum = 0;
    const auto flush = [&] {
      if (own_segment >= 0) visit(own_segment, own_sum);
      own_segment = -1;
    };
    for_segments_reaching(lowest_, [&](int segment, const SegmentLogits& logits) {
      const float sum = logits.sum([&](float logit) { return kept_weight(logit, with_min_p); });
      if (count % kWarpSize == ptx::lane_index()) {
        own_segment = segment;
        own_sum = sum;
      }
      if (++count % kWarpSize == 0) flush();
    });
    flush();
  }

  RL_DEVICE float total_weight() const {
    float own = 0;
    for_segment_weights(false, [&](int /*segment*/, float sum) { own += sum; });
    return sum_over_lanes(same_bits<float>(of_each_warp(same_bits<uint32_t>(sum_over_lanes(own)))));
  }

  // Returns the part of the range that holds the bin in which the wanted amount is reached.
  RL_DEVICE Selection narrowed(Selection range) const {
    const uint32_t first = scratch_.bins[2 * threadIdx.x];
    const uint32_t own = first + scratch_.bins[2 * threadIdx.x + 1];
    uint32_t through = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0U, through, distance);
      if (ptx::lane_index() >= distance) through += earlier;
    }
    const uint32_t of_warp = of_each_warp(through);
    through += __reduce_add_sync(~0U, ptx::lane_index() < warp_ ? of_warp : 0);
    if (__reduce_add_sync(~0U, of_warp) < range.wanted) return range.exhausted();
    if (through >= range.wanted && through - own < range.wanted) {
      const bool is_second = through - own + first < range.wanted;
      scratch_.bins[0] = 2 * threadIdx.x + (is_second ? 1 : 0);
      scratch_.bins[1] = through - own + (is_second ? first : 0);
    }
    __syncthreads();
    return range.within(scratch_.bins[0], scratch_.bins[1]);
  }

  // Raises the threshold to the highest key such that the amounts of the logits from there up reach `wanted`.
  // The same search over only the segments' maxima gives a lower bound cheaply.
  template <class Amount>
  RL_DEVICE void raise_threshold(uint32_t wanted, bool bounds_first, Amount&& amount_of) {
#pragma unroll 1
    for (int pass = bounds_first ? 0 : 1; pass < 2; ++pass) {
      Selection range{lowest_, problem_.key_of(most_), wanted};
#pragma unroll 1
      while (!range.done()) {
        const auto add = [&](float logit) {
          if (const uint32_t key = problem_.key_of(logit); range.holds(key))
            atomicAdd(&scratch_.bins[range.bin_of(key)], amount_of(logit));
        };
        __syncthreads();
        scratch_.bins[2 * threadIdx.x] = scratch_.bins[2 * threadIdx.x + 1] = 0;
        __syncthreads();
        if (pass == 0) {
          for_own_summaries([&](int /*segment*/, SegmentSummary summary) { add(summary.most); });
        } else {
          for_segments_reaching(range.low, [&](int /*segment*/, const SegmentLogits& logits) {
#pragma unroll
            for (const float logit : logits.values) add(logit);
          });
        }
        __syncthreads();
        range = narrowed(range);
      }
      lowest_ = range.low;
    }
  }

  const SampleProblem& problem_;
  const int64_t row_;
  const SegmentSummary* summaries_;
  SamplerScratch& scratch_;
  const SampleRules rules_;
  const int warp_ = ptx::warp_index();
  float most_ = 0;
  uint32_t lowest_ = 0;  // The key of the lowest logit that is kept.
};

}  // namespace ridgeline::gpu
