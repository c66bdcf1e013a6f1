// The warp shuffles and votes that GroupedScheduler needs.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {

struct SchedulingWarp {
  static constexpr int kLanes = 32;
  static constexpr uint32_t kAll = 0xffffffffU;

  RL_DEVICE static int lane() { return ptx::lane_index(); }
  RL_DEVICE static int read(int value, int from) { return __shfl_sync(kAll, value, from); }
  RL_DEVICE static int earlier(int value, int distance) { return __shfl_up_sync(kAll, value, distance); }
  RL_DEVICE static int count(bool flag) { return __popc(__ballot_sync(kAll, flag)); }
  RL_DEVICE static int next_with(bool flag) {
    const uint32_t later = __ballot_sync(kAll, flag) & (kAll << 1 << lane());
    return later == 0 ? kLanes : __ffs(static_cast<int>(later)) - 1;
  }
};

}  // namespace ridgeline::gpu
