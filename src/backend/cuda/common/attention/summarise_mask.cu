// The kernel that summarises each row of a mask as a MaskRow.
#include "backend/cuda/common/attention/summarise_mask.h"

#include "backend/cuda/common/attention/lanes.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kVectorBytes = sizeof(uint4);
constexpr int kInFlight = 4;

struct SummaryParams {
  Matrix mask;
  MaskRow* summaries;
  int* needs_repair;
  FastDivisor queries;
  FastDivisor heads;
  FastDivisor granule_keys;
  int rows;
  int keys;
  int row_warps;  // The warps that share a row: one, or all of a block's.
};

template <Dtype kDtype>
class RowReader {
 public:
  RL_DEVICE RowReader(const SummaryParams& params, const std::byte* entries)
      : params_(params), entries_(entries) {}

  // Returns this thread's share of the summary. The whole warp must call this.
  RL_DEVICE MaskRow read(int thread, int threads) {
    const int keys = params_.keys;
    const auto misaligned =
        static_cast<int>((0 - reinterpret_cast<uintptr_t>(entries_)) % kVectorBytes / kSize);
    const int head = params_.mask.column_stride == 1 ? min(misaligned, keys) : keys;
    const int vectors = (keys - head) / kLength;
#pragma unroll 1
    for (int index = thread; index < keys - vectors * kLength; index += threads)
      note_entry(index < head ? index : index + vectors * kLength);
#pragma unroll 1
    for (int first = 0; first < vectors;) {
      const int count = first == 0 && vectors > kInFlight * threads ? 1 : kInFlight;
      const auto key_of = [&](int i) { return head + (first + i * threads + thread) * kLength; };
      const auto exists = [&](int i) { return i < count && first + i * threads + thread < vectors; };
      uint4 loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (exists(i)) loaded[i] = read_at<uint4>(entries_ + int64_t{key_of(i)} * kSize);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (exists(i)) note_vector(key_of(i), loaded[i]);
      }
      // A bias is not worth reading twice, so its row is given up at the first sign of it.
      if (ptx::any_lane((summary_.flags & MaskRow::kHasBias) != 0))
        return {.shown = ~uint64_t{0}, .altered = ~uint64_t{0}, .flags = MaskRow::kHasBias};
      first += count * threads;
    }
    return summary_;
  }

 private:
  static constexpr int kSize = size_of(kDtype);
  static constexpr int kLength = kVectorBytes / kSize;

  RL_DEVICE static float entry_of(uint32_t bits) {
    if constexpr (kDtype == Dtype::kBool) return bits % 256 != 0 ? 0.0F : kNoScore;
    return upcast(bits, kDtype);
  }

  RL_DEVICE uint64_t granule_of(int key) const {
    return uint64_t{1} << params_.granule_keys.divide(key).quotient;
  }

  RL_DEVICE void note(int first, int last, float added) {
    summary_.note(first, last, granule_of(first) | granule_of(last), added, greatest_faint_entry(kDtype));
  }

  RL_DEVICE void note_entry(int key) {
    note(key, key, AttentionProblem::mask_entry(entries_ + key * params_.mask.column_stride * kSize, kDtype));
  }

  // Nearly every vector repeats one entry. In any other, the entries of 0 and the faint ones are found as
  // sets.
  RL_DEVICE void note_vector(int key, uint4 words) {
    const uint32_t repeated = ptx::permute(words.x, 0, kSize == 1 ? 0 : (kSize == 2 ? 0x1010 : 0x3210));
    if (((words.x ^ repeated) | (words.y ^ repeated) | (words.z ^ repeated) | (words.w ^ repeated)) == 0) {
      note(key, key + kLength - 1, entry_of(words.x));
      return;
    }
    const uint32_t own[] = {words.x, words.y, words.z, words.w};
    uint32_t zeros = 0;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const float added = entry_of(own[i * kSize / 4] >> i * kSize % 4 * 8);
      zeros |= added == 0 ? 1U << i : 0;
      if (added != 0 && added != kNoScore)
        summary_.flags |= added <= greatest_faint_entry(kDtype) ? MaskRow::kHasFaint : MaskRow::kHasBias;
    }
    if (__popc(zeros) < kLength) summary_.altered |= granule_of(key) | granule_of(key + kLength - 1);
    if (zeros == 0) return;
    const int first = key + __ffs(static_cast<int>(zeros)) - 1;
    const int last = key + 31 - __builtin_clz(zeros);
    note(first, last, 0);
    summary_.zeros -= last + 1 - first - __popc(zeros);
  }

  const SummaryParams& params_;
  const std::byte* entries_;
  MaskRow summary_;
};

RL_DEVICE MaskRow joined_over_lanes(const MaskRow& own) {
  return {.shown = or_of_lanes(own.shown),
          .altered = or_of_lanes(own.altered),
          .begin = static_cast<int>(~__reduce_max_sync(~0U, ~static_cast<unsigned>(own.begin))),
          .end = static_cast<int>(__reduce_max_sync(~0U, static_cast<unsigned>(own.end))),
          .zeros = static_cast<int>(__reduce_add_sync(~0U, own.zeros)),
          .flags = __reduce_or_sync(~0U, own.flags)};
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads, 4) summarise(const __grid_constant__ SummaryParams params) {
  __shared__ uint4 of_warps[kWarps][sizeof(MaskRow) / sizeof(uint4)];
  const auto slot = [&](int warp) -> MaskRow& { return *reinterpret_cast<MaskRow*>(of_warps[warp]); };
  const int warp = ptx::warp_index();
  const bool shares = params.row_warps > 1;
  const int rows_in_block = shares ? 1 : kWarps;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.needs_repair = 0;
#pragma unroll 1
  for (int row = static_cast<int>(blockIdx.x) * rows_in_block + (shares ? 0 : warp); row < params.rows;
       row += static_cast<int>(gridDim.x) * rows_in_block) {
    const auto [matrix, query] = params.queries.divide(row);
    const auto [batch, head] = params.heads.divide(matrix);
    MaskRow summary = joined_over_lanes(
        RowReader<kDtype>(params, params.mask.address({batch, head}, query, 0))
            .read(shares ? static_cast<int>(threadIdx.x) : ptx::lane_index(), params.row_warps * kWarpSize));
    if (shares) {
      if (ptx::lane_index() == 0) slot(warp) = summary;
      __syncthreads();
      summary = joined_over_lanes(ptx::lane_index() < kWarps ? slot(ptx::lane_index()) : MaskRow{});
      __syncthreads();
    }
    if (ptx::lane_index() == 0 && (!shares || warp == 0)) params.summaries[row] = summary;
  }
}

const void* kernel_for(Dtype dtype) {
  if (dtype == Dtype::kBool) return reinterpret_cast<const void*>(&summarise<Dtype::kBool>);
  if (dtype == Dtype::kFloat32) return reinterpret_cast<const void*>(&summarise<Dtype::kFloat32>);
  if (dtype == Dtype::kFloat16) return reinterpret_cast<const void*>(&summarise<Dtype::kFloat16>);
  return reinterpret_cast<const void*>(&summarise<Dtype::kBfloat16>);
}

}  // namespace

void launch_summarise_mask(const Queue& queue, AttentionParams& params, const GpuAttentionPlan& plan,
                           std::byte* workspace) {
  const AttentionProblem& problem = params.problem;
  const MaskSizes sizes(problem);
  const int granule_blocks = blocks_in_granule(problem.keys, plan.tiling.keys);
  auto* summaries = reinterpret_cast<MaskRow*>(workspace);
  params.needs_repair = reinterpret_cast<int*>(summaries + plan.mask_rows);
  params.mask_rows = {
      plan.mask_rows > 0 ? summaries : nullptr, sizes.batches > 1 ? sizes.heads * sizes.queries : 0,
      sizes.heads > 1 ? sizes.queries : 0, sizes.queries > 1 ? 1 : 0, FastDivisor(granule_blocks)};

  const bool has_few_long_rows =
      plan.mask_rows < kWarps * plan.sm_limit &&
      int64_t{problem.keys} * size_of(problem.mask.dtype) > kWarpSize * kInFlight * kVectorBytes;
  const SummaryParams summary{problem.mask,
                              summaries,
                              params.needs_repair,
                              FastDivisor(sizes.queries),
                              FastDivisor(sizes.heads),
                              FastDivisor(granule_blocks * plan.tiling.keys),
                              plan.mask_rows,
                              problem.keys,
                              has_few_long_rows ? kWarps : 1};
  const int blocks = larger(has_few_long_rows ? plan.mask_rows : ceil_div(plan.mask_rows, kWarps), 1);
  launch(queue, kernel_for(problem.mask.dtype), {looping_grid(blocks, queue.gpu, plan.sm_limit), kThreads},
         &summary);
}

}  // namespace ridgeline::gpu
