// Prefetches for paged decoding. A short decode is a chain of dependent loads (length, page table, keys), and
// these shorten each link.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"

namespace ridgeline::gpu {

inline constexpr int kPageEntriesInSector = 8;

// One warp of every block prefetches a little of the lengths and the page table into L2. That is harmless
// before the PDL wait, even while the previous kernel writes them.
RL_DEVICE void prefetch_paging(const AttentionProblem& problem) {
  const Paging& paging = problem.paging;
  const int sectors = ceil_div(problem.keys >> paging.page_shift, kPageEntriesInSector);
  const auto own = static_cast<int>(ptx::lane_index() * gridDim.x + blockIdx.x);
  const int row = own / sectors;
  if (row >= problem.sequences - (problem.packed() ? 2 : 0)) return;
  if (own % sectors == 0) ptx::prefetch(paging.lengths.address(0, row));
  ptx::prefetch(paging.table.address(row, int64_t{own % sectors} * kPageEntriesInSector));
}

// The first consumer reads the length and the pages before the PDL wait, as a guess that is nearly always
// right. So as soon as the wait ends, each thread can prefetch a key and its value into L2.
template <class Traits>
RL_DEVICE void prefetch_first_keys(const AttentionParams& params) {
  constexpr int kLineBytes = 128;
  const AttentionProblem& problem = params.problem;
  const Paging& paging = problem.paging;
  if (problem.packed() || !paging.present() || params.streams_keys) return;
  const auto guess = [](const Indices& indices, int index, int most) {
    return clamped_index(indices.value_of(indices.latest(index)), most);
  };
  const auto step = static_cast<int>(blockIdx.x);
  const int sequence = params.scheduler.sequence_of(step);
  const AttentionWork work =
      params.scheduler.supposed_item(problem, step, guess(paging.lengths, sequence, problem.keys));
  const int key = work.block_begin * Traits::kKeys + static_cast<int>(threadIdx.x);
  if (work.reaches(key) && key < work.block_end * Traits::kKeys) {
    Indices pages = paging.table;
    pages.data += sequence * pages.row_step;
    const BatchIndex page{guess(pages, key >> paging.page_shift, paging.page_count - 1), work.kv_head};
    const int row = key & ((1 << paging.page_shift) - 1);
    const std::byte* rows[] = {ptx::opaque_copy(problem.k.address(page, row, 0)),
                               ptx::opaque_copy(problem.v.address(page, row, 0))};
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int offset = 0; offset < 2 * Traits::kHeadDim; offset += kLineBytes) {
      if (offset < 2 * problem.head_dim) ptx::prefetch(rows[0] + offset);
      if (offset < 2 * problem.head_dim_v) ptx::prefetch(rows[1] + offset);
    }
  }
  __syncwarp();
}

// Brings the start of the first item's page table into L1, while the sequence's length is still loading. It
// always returns true, but the compiler keeps its loads only if the caller uses the result.
RL_DEVICE bool touch_pages(const AttentionParams& params) {
  const AttentionProblem& problem = params.problem;
  if (problem.packed() || !problem.paging.present()) return true;
  const int entry = ptx::lane_index() * kPageEntriesInSector;
  const int sequence = params.scheduler.sequence_of(static_cast<int>(blockIdx.x));
  const int64_t page =
      entry < problem.keys >> problem.paging.page_shift ? problem.paging.table.at(sequence, entry) : 0;
  return !ptx::any_lane(ptx::zero_from(static_cast<uint32_t>(page)) != 0);
}

}  // namespace ridgeline::gpu
