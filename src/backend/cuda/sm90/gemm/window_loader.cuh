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

  // Windows have a role of their own. In one loop with the other loads, ptxas runs out of uniform registers,
  // and the consumers spill.
  static constexpr bool kCanTakeWarp = true;
  RL_DEVICE static bool takes_warp_for_a(const GemmParams& params) { return params.loads[0].has_windows; }

  RL_DEVICE void load_a_by_warp(const WorkItem& work) {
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
      const auto [frame, in_frame] = windows_.frame_stages.divide(k);
      const auto [filter_pos, stage] = windows_.stages_per_position.divide(in_frame);
      const auto [along_h, along_w] = windows_.filter_size_w.divide(filter_pos);
      corner.x = first_channel + stage * Traits::kStageK;
      corner.w = image * windows_.frame_stride + frame * windows_.frame_dilation;
      const ptx::Im2colOffset offsets{static_cast<uint16_t>(along_w * windows_.along_w.dilation),
                                      static_cast<uint16_t>(along_h * windows_.along_h.dilation)};
      pipeline.producer_acquire();
      if (ptx::elect_one()) {
        Barrier& full = pipeline.full(pipeline.stage());
        full.arrive_expecting(bytes);
        if (box.inside && this->load_params().boxes > 1) {
          ptx::tma_multicast_windows(pipeline.data() + box.offset, *box.map, corner, offsets, full.word(),
                                     this->sharer_mask());
        } else if (box.inside) {
          ptx::tma_load_windows(pipeline.data() + box.offset, *box.map, corner, offsets, full.word());
        }
      }
      __syncwarp();
    }
  }

 private:
  const Im2colParams& windows_;
};

}  // namespace ridgeline::gpu
