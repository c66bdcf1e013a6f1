// Launches the planned portable attention tile.
#include "backend/cuda/sm80/attention/launch.h"

#include <utility>

namespace ridgeline::gpu {
namespace {

template <int... kIndices>
constexpr auto kernel_table(std::integer_sequence<int, kIndices...> /*tiles*/) {
  return std::array{&portable_attention_kernel<kIndices>...};
}

}  // namespace

void launch_portable_attention(const Queue& queue, const AttentionParams& params,
                               const GpuAttentionPlan& plan) {
  static constexpr auto kKernels =
      kernel_table(std::make_integer_sequence<int, kPortableAttentionTileCount>());
  launch(queue, kKernels[plan.tile](params.problem.q.dtype),
         {looping_grid(params.scheduler.steps(), queue.gpu, plan.sm_limit), kPortableAttentionThreads,
          portable_shared_bytes(plan.compiled())},
         &params);
}

}  // namespace ridgeline::gpu
