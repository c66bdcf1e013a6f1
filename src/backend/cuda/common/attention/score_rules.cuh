// Scales, soft-caps and masks a thread's scores before the softmax, as AttentionProblem defines it.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/attention/thread_place.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "core/activation.h"

namespace ridgeline::gpu {

template <class Traits>
class ScoreRules {
 public:
  using Scores = typename Traits::Scores;

  RL_DEVICE ScoreRules(const AttentionParams& params, const ThreadPlace& place)
      : params_(params), problem_(params.problem), place_(place) {}

  RL_DEVICE void scale_cap_and_mask(const AttentionWork& work, int block, Scores& scores) const {
    if (problem_.softcap > 0) {
      cap(scores);
    } else {
#pragma unroll
      for (float& score : scores) score *= problem_.scale;
    }
    if constexpr (Traits::kTakesMask) {
      if (!problem_.mask.present()) return;
      if (problem_.mask.dtype == Dtype::kBool) {
        mask<uint8_t>(work, block, scores, [](uint32_t sees) { return sees != 0 ? 0.0F : kNoScore; });
      } else if (problem_.mask.dtype == Dtype::kFloat32) {
        mask<float>(work, block, scores, [](float added) { return added; });
      } else {
        mask<uint16_t>(work, block, scores, [](uint32_t bits) { return upcast(bits, Traits::kDtype); });
      }
    }
  }

  // Masks out the keys that lie outside each row's causal or sliding window, or past the end.
  RL_DEVICE void cut(const AttentionWork& work, int block, Scores& scores) const {
    AttentionWork::Keys seen[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [begin, end] = work.keys_of(problem_, params_.scheduler.row_of(work, place_.row(h)).query);
      seen[h] = {begin - first_key(block), end - first_key(block)};
    }
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 2; ++i) {
      const auto [begin, end] = seen[half_of(i)];
      if (column_of(i) < begin || column_of(i) >= end) scores[i] = kNoScore;
    }
  }

 private:
  RL_DEVICE int first_key(int block) const { return block * Traits::kKeys + place_.first_column(); }

  // Applies the soft cap through exp2. The hardware's tanh keeps 11 bits, which a cap of 50 would turn into
  // an error of 2% in a probability.
  RL_DEVICE void cap(Scores& scores) const {
    const float cap = problem_.softcap;
    const float factor = 2 * kLog2E * problem_.scale * ptx::FastMath::reciprocal(cap);
#pragma unroll
    for (float& score : scores)
      score = fmaf(-2 * cap, ptx::FastMath::reciprocal(1 + ptx::FastMath::exp2(score * factor)), cap);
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
