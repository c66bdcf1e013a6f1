// A swapped tile's producers. Each is a whole warp, which also copies its operand's scales, as they are, into
// the stage's WordLayout. They must travel with the stage: while the ring keeps the memory busy, even a load
// that hits in L2 takes about 2 us.
#pragma once

#include "cuda/gemm/swapped_traits.cuh"
#include "cuda/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class SwappedLoader : public TmaLoader<Traits, true> {
 public:
  static constexpr int kArrivals = TmaLoader<Traits>::kArrivals + (Traits::kScalesA ? 2 : 1) * kWarpSize;

  RL_DEVICE SwappedLoader(const SwappedGemmParams& params, bool loads_b, ClusterPosition position, Ring ring)
      : TmaLoader<Traits, true>(params, loads_b, position, ring),
        params_(params),
        loads_b_(loads_b),
        words_(reinterpret_cast<uint32_t*>(ring.first_stage() + params.layout.scales)) {}

  RL_DEVICE void load(const WorkItem& work) {
    if (loads_b_) {
      load_b(work);
    } else if constexpr (Traits::kScalesA) {
      load_a(work);
    } else {
      TmaLoader<Traits, true>::load(work);
    }
  }

  RL_DEVICE static void before_exit() { ptx::wait_for_copied_words(); }

 private:
  // Calls copy(k, its words) for each stage.
  template <class Copy>
  RL_DEVICE void load_with(const WorkItem& work, Copy&& copy) {
    TmaLoader<Traits, true>::load(work, [&](int k, int stage, Barrier& full) {
      copy(k, words_ + stage * params_.words.per_stage);
      ptx::arrive_after_copied_words(full.word());
    });
  }

  // A's scales are fp32. Past the end of K they become zeros.
  RL_DEVICE void load_a(const WorkItem& work) {
    constexpr int kRuns = Traits::kStageDepth / kFp8StageDepth;
    constexpr int kRowsAtOnce = kWarpSize / kRuns;
    constexpr int kPasses = ceil_div(Traits::kRows, kRowsAtOnce);
    const ScaleSource& source = params_.scales[0];
    const int run = ptx::lane_index() % kRuns;
    const int row = ptx::lane_index() / kRuns;
    const std::byte* rows[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) rows[i] = source.row(work.batch(), work.row + row + i * kRowsAtOnce);
    load_with(work, [&](int k, uint32_t* words) {
      const int offset = source.offset_of_run(k * kRuns + run);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (row + i * kRowsAtOnce < work.valid_rows) {
          ptx::copy_word(words + run * Traits::kRows + row + i * kRowsAtOnce,
                         rows[i] + offset / 4 * source.word_step, offset < source.row_bytes ? 4 : 0);
        }
      }
    });
  }

  // A lane takes every so many words of every so many entries in each half of the tile. Those are a multiple
  // of four rows apart, so they all start at the same place in a word.
  RL_DEVICE void load_b(const WorkItem& work) {
    constexpr int kLanesPerEntry = Traits::kFp4 ? 2 : 1;
    constexpr int kAtOnce = kWarpSize / kLanesPerEntry;
    constexpr int kHalf = Traits::kColumns / 2;
    const ScaleSource& source = params_.scales[1];
    const WordLayout& layout = params_.words;
    const int first_word = ptx::lane_index() % kLanesPerEntry;
    const int entry = ptx::lane_index() / kLanesPerEntry;
    const int entry_rows = Traits::kFp4 ? 1 : 1 << layout.entry_shift;
    const bool gated = params_.epilogue.activation.gated();
    const std::byte* firsts[2];
    int rows_left[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = (gated ? 0 : half * kHalf) + entry * entry_rows;
      firsts[half] = source.row(work.batch(), params_.b_row(gated && half == 1, work.column + column));
      rows_left[half] = min(kHalf - entry * entry_rows, work.valid_columns - column);
    }
    const int64_t pass_step = int64_t{source.block_row_step} * kAtOnce * params_.row_step;
    load_with(work, [&](int k, uint32_t* words) {
      const int offset = source.offset_of_run(k * (Traits::kStageDepth / Traits::kScaleDepth));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int skew = place_in_word(firsts[half]);
#pragma unroll 1
        for (int word = first_word; word < layout.b_words; word += kLanesPerEntry) {
          const int index = (skew + offset) / 4 + word;
          const int bytes = min(max(skew + source.row_bytes - 4 * index, 0), 4);
          const std::byte* from = firsts[half] - skew + index * source.word_step;
          uint32_t* to =
              words + layout.b_first + word * layout.b_pitch + (half * kHalf >> layout.entry_shift) + entry;
#pragma unroll
          for (int pass = 0; pass < kHalf / kAtOnce; ++pass, from += pass_step) {
            if (pass * kAtOnce * entry_rows < rows_left[half])
              ptx::copy_word(to + pass * kAtOnce, from, bytes);
          }
        }
      }
    });
  }

  const SwappedGemmParams& params_;
  const bool loads_b_;
  uint32_t* words_;
};

}  // namespace ridgeline::gpu
