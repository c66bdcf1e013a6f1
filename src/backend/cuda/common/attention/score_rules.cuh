// Scales, soft-caps and masks a thread's scores before the softmax, as AttentionProblem defines it.
#pragma once

#include "backend/cuda/common/attention/online_softmax.cuh"
#include "core/activation.h"

namespace ridgeline::gpu {

template <class Traits>
class ScoreRules {
 public:
  using Scores = typename Traits::Scores;

  RL_DEVICE ScoreRules(const AttentionParams& params, const ThreadPlace& place)
      : params_(params), problem_(params.problem), place_(place) {}

  // Returns the scale that the softmax must still apply. In a `clear` block, every row sees every key and the
  // mask adds nothing. `scale` is that of the rows of quantised operands.
  RL_DEVICE ScoreScale apply(const AttentionWork& work, int block, bool clear, ScoreScale scale,
                             Scores& scores) const {
    return adjust(work, block, clear, scale, scores) ? ScoreScale::of(1, 1) : scale;
  }
  RL_DEVICE ScoreScale apply(const AttentionWork& work, int block, bool clear, Scores& scores) const {
    const bool scaled = adjust(work, block, clear, ScoreScale::of(problem_.scale, problem_.scale), scores);
    return Traits::kTakesMask && scaled ? ScoreScale::of(1, 1) : params_.folded_scale;
  }

 private:
  static constexpr int kOwnKeys = Traits::kKeys / 4;
  static_assert(kOwnKeys < 64);

  // Returns whether it has scaled the scores.
  RL_DEVICE bool adjust(const AttentionWork& work, int block, bool clear, ScoreScale scale,
                        Scores& scores) const {
    const bool masked = Traits::kTakesMask && !clear && problem_.mask.present();
    const bool adds_mask = masked && ptx::keep_uniform(work.mask_has_ranges) == 0;
    const bool scales = (Traits::kMayAdjustScores && params_.adjusts_scores) || adds_mask;
    if (scales) scale_and_cap(scale, scores);
    if (adds_mask) add_mask(work, block, scores);
    if (!clear) cut(work, block, masked && !adds_mask, scores);
    return scales;
  }

  RL_DEVICE int first_key(int block) const { return block * Traits::kKeys + place_.first_column(); }

  RL_DEVICE void scale_and_cap(ScoreScale scale, Scores& scores) const {
    if (problem_.softcap > 0) return cap(scale, scores);
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 2; ++i) scores[i] *= scale.rows[half_of(i)];
  }

  RL_DEVICE void add_mask(const AttentionWork& work, int block, Scores& scores) const {
    if (problem_.mask.dtype == Dtype::kBool) {
      mask<uint8_t>(work, block, scores, [](uint32_t sees) { return sees != 0 ? 0.0F : kNoScore; });
    } else if (problem_.mask.dtype == Dtype::kFloat32) {
      mask<float>(work, block, scores, [](float added) { return added; });
    } else {
      mask<uint16_t>(work, block, scores, [](uint32_t bits) { return upcast(bits, Traits::kDtype); });
    }
  }

  // Masks out the keys that lie outside each row's causal or sliding window, past the end, or outside the
  // range that the row's mask shows.
  RL_DEVICE void cut(const AttentionWork& work, int block, bool to_mask_ranges, Scores& scores) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [query, head] = params_.scheduler.row_of(work, place_.row(h));
      AttentionWork::Keys keys = work.keys_of(problem_, query);
      if (to_mask_ranges) {
        const MaskRow& row =
            params_.mask_rows.of(work.batch, head, work.first_query + min(query, work.queries - 1));
        keys = {max(keys.begin, row.begin), min(keys.end, row.end)};
      }
      const uint64_t seen = own_keys_below(keys.end, block) & ~own_keys_below(keys.begin, block);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        if ((static_cast<uint32_t>(seen >> i / 32 * 32) & 1U << i % 32) == 0)
          scores[i / 2 * 4 + 2 * h + i % 2] = kNoScore;
      }
    }
  }

  // Returns a bit for each of a row's scores in this thread whose key is below `key`.
  RL_DEVICE uint64_t own_keys_below(int key, int block) const {
    const int columns = min(max(key - first_key(block), 0), Traits::kKeys);
    return (uint64_t{1} << (columns / 8 * 2 + min(columns % 8, 2))) - 1;
  }

  // Applies the soft cap through exp2. The hardware's tanh keeps 11 bits, which a cap of 50 would turn into
  // an error of 2% in a probability.
  RL_DEVICE void cap(ScoreScale scale, Scores& scores) const {
    const float cap = problem_.softcap;
#pragma unroll
    for (float& factor : scale.rows) factor = 2 * kLog2E * factor * ptx::FastMath::reciprocal(cap);
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 2; ++i) {
      const float power = ptx::FastMath::exp2(scores[i] * scale.rows[half_of(i)]);
      scores[i] = fmaf(-2 * cap, ptx::FastMath::reciprocal(1 + power), cap);
    }
  }

  // Adds the attention mask to the scores. Rows past the last query read that query's row of the mask.
  template <class Stored, class Upcast>
  RL_DEVICE void mask(const AttentionWork& work, int block, Scores& scores, Upcast&& upcast_mask) const {
    struct alignas(2 * sizeof(Stored)) Pair {
      Stored values[2];
    };
    const int first = first_key(block);
    const Stored* rows[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [query, head] = params_.scheduler.row_of(work, place_.row(h));
      rows[h] = reinterpret_cast<const Stored*>(
          problem_.mask.address({work.batch, head}, work.first_query + min(query, work.queries - 1), first));
    }
    const auto add = [&](int i, Stored stored) {
      const float added = upcast_mask(stored);
      scores[i] = added == kNoScore ? kNoScore : scores[i] + added;
    };
    if (params_.mask_has_pairs && (block + 1) * Traits::kKeys <= problem_.keys) {
#pragma unroll
      for (int i = 0; i < Traits::kKeys / 2; i += 2) {
        const Pair pair = *reinterpret_cast<const Pair*>(rows[half_of(i)] + column_of(i));
        add(i, pair.values[0]);
        add(i + 1, pair.values[1]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 2; ++i) {
      const Stored*& next = rows[half_of(i)];
      add(i, column_of(i) < problem_.keys - first ? *next : Stored{});
      next += (i % 2 == 0 ? 1 : 7) * problem_.mask.column_stride;
    }
  }

  const AttentionParams& params_;
  const AttentionProblem& problem_;
  const ThreadPlace place_;
};

}  // namespace ridgeline::gpu
