// The producers of a swapped tile. If A has scales, its producer is a whole warp, which copies them into each
// stage.
#pragma once

#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

// `Base` loads the values.
template <class Traits, class Base>
class SwappedLoader : public Base {
 public:
  static constexpr bool kCanTakeWarp = Traits::kScalesA || Base::kCanTakeWarp;

  RL_DEVICE static int arrivals(const GemmParams& params) { return Base::arrivals(params, Traits::kScalesA); }

  template <class Params>
  RL_DEVICE SwappedLoader(const Params& params, bool loads_b, ClusterPosition position, Pipeline pipeline)
      : Base(params, loads_b, position, pipeline),
        source_(params.scales[0]),
        only_at_end_(params.a_scales_at_end),
        scales_(reinterpret_cast<float*>(pipeline.first_stage() + params.layout.scales)) {}

  RL_DEVICE static bool takes_warp_for_a(const GemmParams& params) {
    return Traits::kScalesA || Base::takes_warp_for_a(params);
  }

  RL_DEVICE void load_a_by_warp(const WorkItem& work) {
    if constexpr (Traits::kScalesA) {
      load_a_and_scales(work);
    } else {
      Base::load_a_by_warp(work);
    }
  }

  RL_DEVICE static void before_exit() { ptx::wait_for_copied_words(); }

 private:
  // The scales are fp32. Past the end of K the values are zeros, and the last scale serves them.
  RL_DEVICE void load_a_and_scales(const WorkItem& work) {
    constexpr int kScaleBlocks = Traits::kStageK / kFp8StageK;
    constexpr int kRowsAtOnce = kWarpSize / kScaleBlocks;
    constexpr int kPasses = ceil_div(Traits::kRows, kRowsAtOnce);
    const int block = ptx::lane_index() % kScaleBlocks;
    const int row = ptx::lane_index() / kScaleBlocks;
    const std::byte* rows[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      rows[i] = source_.row(work.batch(), work.source_of(row + i * kRowsAtOnce) + work.scale_shift);
    this->load_with_warp(work, [&](int k, int stage, Barrier& full) {
      const unsigned offset = min(source_.offset_of_block(k * kScaleBlocks + block), source_.row_bytes - 4);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (row + i * kRowsAtOnce < work.valid_rows && (!only_at_end_ || k + 1 == work.k_end)) {
          ptx::copy_word(scales_ + stage * Traits::kAScales + block * Traits::kRows + row + i * kRowsAtOnce,
                         rows[i] + static_cast<int>(offset / 4) * source_.word_step);
        }
      }
      ptx::arrive_after_copied_words(full.word());
    });
  }

  const ScaleSource& source_;
  const bool& only_at_end_;
  float* scales_;
};

}  // namespace ridgeline::gpu
