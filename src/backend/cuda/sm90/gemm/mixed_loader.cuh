// The producers of a mixed tile. A and B are loaded as in a swapped tile, and a third producer adds the
// weights' scales and zero points to each stage.
#pragma once

#include "backend/cuda/sm90/gemm/swapped_loader.cuh"

namespace ridgeline::gpu {

template <class Traits, class Base>
struct MixedLoader : SwappedLoader<Traits, Base> {
  using MixedLoader::SwappedLoader::SwappedLoader;

  RL_DEVICE static int arrivals(const GemmParams& params) {
    return MixedLoader::SwappedLoader::arrivals(params) + 1;
  }
};

template <class Traits>
class WeightScaleLoader {
 public:
  RL_DEVICE WeightScaleLoader(const MixedGemmParams& params, std::byte* shared)
      : params_(params),
        pipeline_(shared + params.layout.weight_scales, params.weight_scales.stage_bytes(),
                  reinterpret_cast<Barrier*>(shared + params.layout.pipeline_barriers), params.stages) {}

  RL_DEVICE static bool needed(const GemmParams& /*params*/) { return true; }

  // It has no barriers of its own, so this only prefetches its tensor maps.
  RL_DEVICE void initialise_barriers() const {
    ptx::prefetch_tensor_map(params_.scale_map);
    if (params_.weight_scales.zero_half > 0) ptx::prefetch_tensor_map(params_.zero_map);
  }

  // Called by the whole warp.
  template <class Work>
  RL_DEVICE void serve(Work& items) {
    items.template for_each<true>([&](const WorkItem& work, bool /*last*/) {
      if (!params_.scales_pdl_safe) ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int k = work.k_begin; k < work.k_end; ++k, pipeline_.advance()) {
        pipeline_.producer_acquire();
        if (ptx::elect_one()) load(work, k);
        __syncwarp();
      }
    });
  }

 private:
  RL_DEVICE void load(const WorkItem& work, int k) const {
    const WeightScaleLayout& layout = params_.weight_scales;
    Barrier& full = pipeline_.full(pipeline_.stage());
    if (pipeline_.has_lapped()) fence_async_proxy();
    full.arrive_expecting(params_.scale_stage_bytes);
    const int group = k * (Traits::kStageK / kUpcastK) >> params_.group_shift;
#pragma unroll 1
    for (int half = 0; half < (params_.splits_halves ? 2 : 1); ++half) {
      const auto corner = [&](BatchAxes axes) {
        const int row = params_.b_row(half == 1, work.column);
        return ptx::BoxCorner{Traits::kFp4 ? group & -kFp4ScaleRun : row, Traits::kFp4 ? row : group,
                              axes.inner ? work.batch_inner : 0, axes.outer ? work.batch_outer : 0};
      };
      ptx::tma_load(pipeline_.data() + half * layout.scale_half, params_.scale_map,
                    corner(params_.scale_batch_axes), full.word());
      if (layout.zero_half > 0) {
        ptx::tma_load(pipeline_.data() + layout.zeros() + half * layout.zero_half, params_.zero_map,
                      corner(params_.zero_batch_axes), full.word());
      }
    }
  }

  const MixedGemmParams& params_;
  Pipeline pipeline_;  // The operands' pipeline, with the scales as its data.
};

}  // namespace ridgeline::gpu
