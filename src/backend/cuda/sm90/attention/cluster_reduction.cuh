// Merges a tile's KV splits through distributed shared memory (DSMEM), with no workspace and no second
// kernel. Each block of the cluster has one work item, and row r is merged by the block of split r % splits.
#pragma once

#include "backend/cuda/common/attention/merge.cuh"
#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

template <class Traits>
class ClusterReduction {
 public:
  RL_DEVICE explicit ClusterReduction(const AttentionParams& params)
      : params_(params), splits_(params.scheduler.splits()) {}

  // The place in a DSMEM reduction buffer for one split's partial result of a row.
  struct Slot {
    uint32_t address;
    uint32_t barrier;

    RL_DEVICE void store(int quad, float4 values) const {
      ptx::send(address + quad * sizeof(float4), barrier, values.x, values.y, values.z, values.w);
    }
  };
  RL_DEVICE Slot slot(int row, int split) const {
    const auto [owned_before, owner] = splits_.divide(row);
    return {ptx::address_in_block(parts_of(owned_before) + split * Traits::kPartQuads, owner),
            ptx::address_in_block(&Traits::reduction_buffer_barrier(), owner)};
  }

  // Merges and stores the rows that this block owns. The first consumer warpgroup calls this.
  RL_DEVICE void merge(const AttentionWork& work) const {
    constexpr int kQuads = Traits::kPartQuads - kTotalQuads;
    const int splits = splits_.divisor();
    const int owned = splits_.divide(params_.scheduler.rows_of(work) + splits - 1 - work.split).quotient;
    Barrier& barrier = Traits::reduction_buffer_barrier();
    if (threadIdx.x == 0) barrier.arrive_expecting(owned * splits * Traits::kPartQuads * sizeof(float4));
#pragma unroll 1
    for (auto index = static_cast<int>(threadIdx.x); index < owned * kQuads; index += kWarpgroupSize) {
      const auto [query, head] = params_.scheduler.row_of(work, index / kQuads * splits + work.split);
      const float sink = params_.problem.sink_of(head);
      barrier.wait(0);
      MergedQuad merged;
      merged.add<kMaxClusterSize>(parts_of(index / kQuads), splits, Traits::kPartQuads, index % kQuads);
      merged.store<Traits::kDtype>(params_.problem, {{work.batch, head}, work.first_query + query},
                                   index % kQuads, sink);
    }
  }

 private:
  RL_DEVICE const float4* parts_of(int owned_row) const {
    return Traits::reduction_buffer() + owned_row * splits_.divisor() * Traits::kPartQuads;
  }

  const AttentionParams& params_;
  const FastDivisor& splits_;
};

}  // namespace ridgeline::gpu
