#include "backend/cuda/plan/gemm/strips.h"

#include <utility>

#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline {

bool suits_strips(const Matrix& matrix, Dtype dtype, int64_t rows, int64_t k) {
  return matrix.dtype == dtype && is_plain(dtype) && size_of(dtype) == 2 && k > 0 && k % 8 == 0 &&
         tma_addressable(matrix, rows, k);
}

std::optional<StripPlan> plan_strips(const StripWork& work, const Gpu& gpu, const Options& options) {
  // With more, a launch is so long that its start does not matter, and the tiles stream a little faster.
  constexpr int kMostBlockStrips = 64;
  constexpr int kMostBytesSharingSm = 200 << 10;
  constexpr int kStageBytes = kStripWarps * kStripChunkBytes;
  // It adds in another order than the tiles, and its grid covers the whole chip.
  if (!gpu.hopper || options.batch_invariant || usable_sms(gpu, options.num_sms) < gpu.sm_count)
    return std::nullopt;
  const int64_t block_units = ceil_div(work.units, gpu.sm_count);
  const int64_t strips = block_units * work.strips_in_unit;
  if (strips > kMostBlockStrips || work.k > kHalfSharedBytes) return std::nullopt;

  StripPlan plan{static_cast<int>(work.units), static_cast<int>(block_units), static_cast<int>(work.k),
                 work.inputs, work.inputs_at_once};
  plan.chunks = FastDivisor(ceil_div(plan.k, kStripChunkK));
  plan.fills_sm = 2 * strips * kRowsInStrip * work.k > kMostBytesSharingSm;
  const int room = plan.fills_sm ? kHopperSharedBytes : kHalfSharedBytes;
  const auto place = [&](int bytes) { return std::exchange(plan.shared_bytes, plan.shared_bytes + bytes); };
  for (plan.stages = room / kStageBytes; plan.stages > 1; --plan.stages) {
    plan.shared_bytes = plan.stages * kStageBytes;
    plan.input_rows = place(plan.inputs * plan.input_pitch());
    plan.partial_sums =
        place(static_cast<int>(strips * kStripWarps * plan.inputs_at_once * kRowsInStrip * sizeof(float)));
    plan.squares = place(kStripWarps * sizeof(float));
    plan.barriers = place(plan.stages * kStripWarps * static_cast<int>(sizeof(uint64_t)));
    if (plan.shared_bytes > room) continue;
    plan.shared_bytes = room;  // Or another block might fit on an SM.
    return plan;
  }
  return std::nullopt;
}

}  // namespace ridgeline
