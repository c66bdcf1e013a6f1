// Loads Q, K and V with cp.async, eight threads to a row. Rows outside the tile become zeros, since a
// probability of zero would not cancel a NaN.
#pragma once

#include "backend/cuda/sm80/attention/traits.cuh"

namespace ridgeline::gpu::portable {

template <int kColumns>
struct RowCopy {
  static constexpr int kLanes = 8;
  static constexpr int kRowStep = kPortableAttentionThreads / kLanes;
  static constexpr int kPitch = padded_row_bytes(kColumns);

  RL_DEVICE static int own_row() { return static_cast<int>(threadIdx.x / kLanes); }
  RL_DEVICE static int own_byte() { return static_cast<int>(threadIdx.x % kLanes) * 16; }

  // Copies this thread's share of the row that is `later` rows after its first. `source` must already include
  // own_byte().
  RL_DEVICE static void copy(uint32_t first_row, int later, const std::byte* source, int columns) {
    const uint32_t destination = first_row + (own_row() + later) * kPitch + own_byte();
#pragma unroll
    for (int byte = 0; byte < 2 * kColumns; byte += 16 * kLanes) {
      if (byte + 16 * kLanes <= 2 * kColumns || byte + own_byte() < 2 * kColumns)
        ptx::copy_16_bytes(destination + byte, source + byte,
                           min(max(2 * columns - byte - own_byte(), 0), 16));
    }
  }
};

template <class Traits>
RL_DEVICE void load_queries(const AttentionParams& params, const AttentionWork& work) {
  using Copy = RowCopy<Traits::kHeadDim>;
  const AttentionProblem& problem = params.problem;
#pragma unroll 1
  for (int later = 0; later < Traits::kRows; later += Copy::kRowStep) {
    const auto [query, head] = params.scheduler.row_of(work, Copy::own_row() + later);
    Copy::copy(Traits::queries(), later,
               problem.q.address({work.batch, head}, work.first_query + query, 0) + Copy::own_byte(),
               query < work.queries ? problem.head_dim : 0);
  }
}

template <class Traits, bool kOfValues>
RL_DEVICE void load_block(const AttentionProblem& problem, const AttentionWork& work, int block) {
  constexpr int kColumns = kOfValues ? Traits::kHeadDimV : Traits::kHeadDim;
  using Copy = RowCopy<kColumns>;
  const Matrix& matrix = kOfValues ? problem.v : problem.k;
  const uint32_t destination = kOfValues ? Traits::values() : Traits::keys();
  const int columns = kOfValues ? problem.head_dim_v : problem.head_dim;
  const int first = block * Traits::kKeys;
  const auto address_of = [&](KeyPlace place) {
    return matrix.data + Copy::own_byte() +
           2 * (place.batch * matrix.batch_strides.outer + work.kv_head * matrix.batch_strides.inner +
                place.row * matrix.row_stride);
  };
  if (!problem.paging.present() && first >= work.key_begin && first + Traits::kKeys <= work.key_end)
      [[likely]] {
    const std::byte* source = address_of({work.batch, work.first_key + first + Copy::own_row()});
#pragma unroll
    for (int later = 0; later < Traits::kKeys;
         later += Copy::kRowStep, source += 2 * Copy::kRowStep * matrix.row_stride)
      Copy::copy(destination, later, source, columns);
    return;
  }
  // All pages are looked up before the first copy waits for its page's address.
  KeyPlace places[Traits::kKeys / Copy::kRowStep] = {};
#pragma unroll
  for (int later = 0; later < Traits::kKeys; later += Copy::kRowStep) {
    if (const int key = first + Copy::own_row() + later; work.reaches(key))
      places[later / Copy::kRowStep] = problem.place_of(work.batch, work.table_row, work.first_key + key);
  }
#pragma unroll
  for (int later = 0; later < Traits::kKeys; later += Copy::kRowStep)
    Copy::copy(destination, later, address_of(places[later / Copy::kRowStep]),
               work.reaches(first + Copy::own_row() + later) ? columns : 0);
}

}  // namespace ridgeline::gpu::portable
