// A swapped tile's producer, which also sends each tile's scales on their way to L2. The consumers ask for
// them only a stage ahead, and the memory, kept busy by the ring, takes about 2 us to answer.
#pragma once

#include "cuda/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <class Traits>
class SwappedLoader : public TmaLoader<Traits> {
 public:
  RL_DEVICE SwappedLoader(const SwappedGemmParams& params, bool loads_b, ClusterPosition position, Ring ring)
      : TmaLoader<Traits>(params, loads_b, position, ring),
        params_(params),
        loads_b_(loads_b),
        split_(position.split) {}

  RL_DEVICE void load(const WorkItem& work) {
    if (!loads_b_) {
      prefetch(params_.scales[0], work, work.row, work.valid_rows);
      const int halves = params_.epilogue.activation.gated() && params_.row_step == 1 ? 2 : 1;
#pragma unroll 1
      for (int half = 0; half < halves; ++half) {
        prefetch(params_.scales[1], work, params_.first_rows[half] + work.column * params_.row_step,
                 work.valid_columns * params_.row_step);
      }
    }
    TmaLoader<Traits>::load(work);
  }

 private:
  // The blocks of a split each take a share of the rows.
  RL_DEVICE void prefetch(const RunScales& scales, const WorkItem& work, int first_row, int rows) const {
    if (!scales.has_dense_rows) return;
    const int first = scales.row_offset(first_row);
    const int bytes = scales.row_offset(first_row + rows - 1) + scales.block_row_step - first;
    const int share = params_.scheduler.splits().divide(bytes).quotient;
    ptx::prefetch_inside(scales.matrix(work.batch()) + first + split_ * share, share);
  }

  const SwappedGemmParams& params_;
  const bool loads_b_;
  const int split_;
};

}  // namespace ridgeline::gpu
