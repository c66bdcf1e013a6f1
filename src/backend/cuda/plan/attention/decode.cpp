#include "backend/cuda/plan/attention/decode.h"

#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/cuda/plan/rope/gpu_plan.h"

namespace ridgeline {

DecodePlan plan_gpu_decode(const DecodeProblem& problem, const Gpu& gpu, const Options& /*options*/) {
  const AttentionProblem& attention = problem.attention;
  DecodePlan plan{.head_tiles = ceil_div(attention.heads / attention.kv_heads, kDecodeHeads)};
  plan.blocks = int64_t{attention.sequences} * attention.kv_heads * plan.head_tiles;
  for (; 4 * plan.blocks < 3 * int64_t{gpu.sm_count} && 1 << plan.split_shift < kMaxClusterSize;
       ++plan.split_shift)
    plan.blocks *= 2;
  return plan;
}

bool gpu_fuses(const DecodeProblem& problem, const Gpu& gpu, const Options& options) {
  // Fewer blocks cannot draw the memory's whole rate, which matters once each has many keys.
  constexpr int kFewestStreamingBlocks = 64;
  constexpr int kFewKeys = 1024;
  const AttentionProblem& attention = problem.attention;
  const Dtype dtype = attention.out.dtype;
  const int size = attention.head_dim;
  const int page = 1 << attention.paging.page_shift;
  // It adds in an order that depends on the batch, and its grid covers the whole chip.
  if (!gpu.hopper || options.batch_invariant || !options.kernel.empty() ||
      usable_sms(gpu, options.num_sms) < gpu.sm_count)
    return false;
  if (size_of(dtype) != 2 || std::min({size, attention.heads, attention.keys}) == 0 || size % 8 != 0 ||
      size > kLargestDecodeHead || attention.head_dim_v != size || page < kDecodeKeys ||
      !tma_addressable(attention.k, page, size) || !tma_addressable(attention.v, page, size) ||
      !has_aligned_quads(attention.out, dtype) ||
      !(has_aligned_quads(problem.rope, dtype, dtype) ||
        has_aligned_quads(problem.rope, dtype, Dtype::kFloat32)))
    return false;
  const DecodePlan plan = plan_gpu_decode(problem, gpu, options);
  return plan.head_tiles <= 2 && (plan.blocks >= kFewestStreamingBlocks ||
                                  std::min(attention.keys, attention.left) >> plan.split_shift <= kFewKeys);
}

}  // namespace ridgeline
