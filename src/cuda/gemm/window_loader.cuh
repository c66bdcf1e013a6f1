// The loader of a dense tile whose A may be a convolution's windows. A row is then a window, and K runs over
// its taps and, within each, over whole stages of channels.
#pragma once

#include "cuda/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class WindowLoader : public TmaLoader<Traits> {
 public:
  RL_DEVICE WindowLoader(const DenseGemmParams& params, bool loads_b, ClusterPosition position, Ring ring)
      : TmaLoader<Traits>(params, loads_b, position, ring), windows_(params.windows) {}

  RL_DEVICE void load(const WorkItem& work) {
    if (!this->feed().has_windows) [[likely]]
      return TmaLoader<Traits>::load(work);
    // Each block that shares A has one box of it.
    const auto box = this->box_at(work, this->first_box());
    const int bytes = this->stage_bytes(work);
    const auto [line, x] = windows_.across.outputs.divide(work.batch_inner * windows_.per_matrix + box.row);
    const auto [image, y] = windows_.down.outputs.divide(line);
    ptx::BoxCorner corner{0, x * windows_.across.stride - windows_.across.padding,
                          y * windows_.down.stride - windows_.down.padding, image};
    const int first_channel = work.batch_outer * windows_.channels;
    Ring& ring = this->ring();
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k, ring.advance()) {
      const auto [tap, stage] = windows_.stages_per_tap.divide(k);
      const auto [down, across] = windows_.taps_across.divide(tap);
      corner.x = first_channel + stage * Traits::kStageDepth;
      const ptx::WindowTap offsets{static_cast<uint16_t>(across * windows_.across.dilation),
                                   static_cast<uint16_t>(down * windows_.down.dilation)};
      ring.wait_until_empty();
      Barrier& full = ring.full(ring.stage());
      full.arrive_expecting(bytes);
      if (!box.inside) continue;
      if (this->feed().boxes > 1) {
        ptx::tma_multicast_windows(ring.data() + box.offset, *box.map, corner, offsets, full.word(),
                                   this->sharer_mask());
      } else {
        ptx::tma_load_windows(ring.data() + box.offset, *box.map, corner, offsets, full.word());
      }
    }
  }

 private:
  const WindowFeed& windows_;
};

}  // namespace ridgeline::gpu
