// The loader of a dense tile, which can also load A in TMA's im2col mode for an implicit GEMM. A row is then
// a convolution's window, and K runs over the filter's positions and, within each, over whole stages of
// channels.
#pragma once

#include "backend/cuda/sm90/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class WindowLoader : public TmaLoader<Traits> {
 public:
  RL_DEVICE WindowLoader(const DenseGemmParams& params, bool loads_b, ClusterPosition position,
                         Pipeline pipeline)
      : TmaLoader<Traits>(params, loads_b, position, pipeline), windows_(params.windows) {}

  RL_DEVICE void load(const WorkItem& work) {
    if (!this->load_params().has_windows) [[likely]]
      return TmaLoader<Traits>::load(work);
    // Each block that shares A has one box of it.
    const auto box = this->box_at(work, this->first_box());
    const int bytes = this->stage_bytes(work);
    const auto [line, x] = windows_.along_w.outputs.divide(work.batch_inner * windows_.per_matrix + box.row);
    const auto [image, y] = windows_.along_h.outputs.divide(line);
    ptx::BoxCorner corner{0, x * windows_.along_w.stride - windows_.along_w.padding,
                          y * windows_.along_h.stride - windows_.along_h.padding, image};
    const int first_channel = work.batch_outer * windows_.channels;
    Pipeline& pipeline = this->pipeline();
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k, pipeline.advance()) {
      const auto [filter_pos, stage] = windows_.stages_per_position.divide(k);
      const auto [along_h, along_w] = windows_.filter_size_w.divide(filter_pos);
      corner.x = first_channel + stage * Traits::kStageK;
      const ptx::Im2colOffset offsets{static_cast<uint16_t>(along_w * windows_.along_w.dilation),
                                      static_cast<uint16_t>(along_h * windows_.along_h.dilation)};
      pipeline.producer_acquire();
      Barrier& full = pipeline.full(pipeline.stage());
      full.arrive_expecting(bytes);
      if (!box.inside) continue;
      if (this->load_params().boxes > 1) {
        ptx::tma_multicast_windows(pipeline.data() + box.offset, *box.map, corner, offsets, full.word(),
                                   this->sharer_mask());
      } else {
        ptx::tma_load_windows(pipeline.data() + box.offset, *box.map, corner, offsets, full.word());
      }
    }
  }

 private:
  const Im2colParams& windows_;
};

}  // namespace ridgeline::gpu
