// Writes one epilogue subtile at a time through TMA. A residual is loaded into the slot that its result will
// be stored from.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/gemm/store_slots.cuh"

namespace ridgeline::gpu {

template <class Traits>
class SubtileWriter {
 public:
  RL_DEVICE SubtileWriter(const GemmParams& params, const ConsumerWarp& warp, const StoreSlots<Traits>& slots,
                          Barrier* slot_barriers)
      : params_(params), warp_(warp), slots_(slots), slot_barriers_(slot_barriers) {}

  // Called during the mainloop for each subtile in order. The first residuals go into their slots, and the
  // others are prefetched into L2.
  RL_DEVICE void request_residual(const WorkItem& work, int subtile) {
    if (subtile == 0) slots_.template wait_for_stores<0>();
    fetch_residual(work, subtile, subtile < kSlots);
  }

  // Called for each subtile in order, even one outside the result, so that the slots keep their order.
  RL_DEVICE void write(const WorkItem& work, int subtile, const SubtilePlace& place,
                       typename Subtiles<Traits>::Values& values) {
    const int slot = subtile % kSlots;
    const bool has_residual = params_.epilogue.residual.present();
    if (has_residual) {
      if (place.inside()) add_residual(slot, values);
    } else if (subtile == 0) {
      slots_.template wait_for_stores<0>();
    } else {
      slots_.template wait_for_stores<kSlots - 1>();
    }
#pragma unroll
    for (int column = 0; column < Subtiles<Traits>::kWidth; column += 16) {
      Fragment fragment;
      slots_.round(&values[column / 2], fragment);
      slots_.write(slot, column, fragment);
    }
    slots_.store_group_end(slot, work, place);
    slots_.send_group([&] { slots_.send(slot, work, place); });
    if (has_residual && subtile + kSlots < Subtiles<Traits>::kCount) {
      slots_.template wait_for_stores<0>();
      fetch_residual(work, subtile + kSlots, true);
    }
  }

 private:
  using Slots = StoreSlots<Traits>;
  static constexpr int kSlots = Slots::kCount;

  RL_DEVICE void fetch_residual(const WorkItem& work, int subtile, bool into_slot) {
    const SubtilePlace place = Subtiles<Traits>::place(work, warp_, subtile);
    if (place.inside() && ptx::elect_one()) {
      Barrier& arrived = slot_barriers_[subtile % kSlots];
      if (into_slot) arrived.arrive_expecting(ceil_div(place.columns, Slots::kBoxColumns) * Slots::kBoxBytes);
#pragma unroll 1
      for (int column = 0; column < place.columns; column += Slots::kBoxColumns) {
        const ptx::BoxCorner corner{place.column + column, place.row,
                                    params_.residual_batch_axes.inner ? work.batch_inner : 0,
                                    params_.residual_batch_axes.outer ? work.batch_outer : 0};
        if (into_slot) {
          ptx::tma_load(slots_.box(subtile % kSlots, column), params_.residual_map, corner, arrived.word());
        } else {
          ptx::tma_prefetch(params_.residual_map, corner);
        }
      }
    }
    __syncwarp();
  }

  RL_DEVICE void add_residual(int slot, typename Subtiles<Traits>::Values& values) {
    slot_barriers_[slot].wait((slot_parities_ >> slot) & 1);
    slot_parities_ ^= 1U << slot;
    const float scale = params_.epilogue.residual_scale;
#pragma unroll
    for (int column = 0; column < Subtiles<Traits>::kWidth; column += 16) {
      Fragment pairs;
      slots_.read(slot, column, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[column / 2 + 2 * i] += scale * upcast(pairs[i] & 0xffffU, Traits::kStoreType);
        values[column / 2 + 2 * i + 1] += scale * upcast(pairs[i] >> 16, Traits::kStoreType);
      }
    }
    if (params_.epilogue.relu_after_residual) {
#pragma unroll
      for (float& value : values) value = ptx::FastMath::at_least(value, 0.0F);
    }
  }

  const GemmParams& params_;
  const ConsumerWarp& warp_;
  const Slots slots_;
  Barrier* slot_barriers_;
  uint32_t slot_parities_ = 0;
};

}  // namespace ridgeline::gpu
