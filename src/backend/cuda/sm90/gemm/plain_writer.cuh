// The epilogue's fast path, for accumulators that need only rounding. It is unrolled, and stores in rounds of
// one subtile for each store slot.
#pragma once

#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/gemm/store_slots.cuh"

namespace ridgeline::gpu {

template <class Traits>
class PlainWriter {
 public:
  RL_DEVICE PlainWriter(const ConsumerWarp& warp, const StoreSlots<Traits>& slots)
      : warp_(warp), slots_(slots) {}

  RL_DEVICE void write(const WorkItem& work, const typename Traits::Accumulators& acc) {
#pragma unroll
    for (int first = 0; first < kFirstHeld; first += kSlots) {
      send_round(work, first,
                 [&](int subtile, int column, Fragment& fragment) { round(acc, subtile, column, fragment); });
    }
    if constexpr (kHolds) {
      for_each_fragment(kFirstHeld, [&](int subtile, int column) {
        round(acc, subtile, column, held_[subtile - kFirstHeld][column / 16]);
      });
      held_work_ = work;
      holding_ = true;
    }
  }

  RL_DEVICE bool holding() const { return kHolds && holding_; }

  // Frees the registers of the deferred store, on a path that defers none.
  RL_DEVICE void forget() {
    for_each_fragment(kFirstHeld, [&](int subtile, int column) {
      ptx::discard_registers(held_[subtile - kFirstHeld][column / 16]);
    });
  }

  RL_DEVICE void send_held() {
    if constexpr (kHolds) {
      send_round(held_work_, kFirstHeld, [&](int subtile, int column, Fragment& fragment) {
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = held_[subtile - kFirstHeld][column / 16][i];
      });
      holding_ = false;
    }
  }

 private:
  using Parts = Subtiles<Traits>;
  static constexpr int kSlots = Traits::kStoreSlots;
  static constexpr int kSlotsPerWideStore = std::max(1, ceil_div(Traits::kWideStoreColumns, kSubtileColumns));
  // An SM writes 32 bytes a cycle, so waiting for slots would stop the tensor cores for a microsecond a tile.
  // Where registers allow, the last round is rounded and held in them, as a deferred store that is sent
  // during the next mainloop.
  static constexpr bool kHolds = Traits::kHoldsLastRound;
  static constexpr int kFirstHeld = kHolds ? (Parts::kCount - 1) / kSlots * kSlots : Parts::kCount;

  template <class Visit>
  RL_DEVICE static void for_each_fragment(int first, Visit&& visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int column = 0; column < Parts::kWidth; column += 16) {
        if (first + slot < Parts::kCount && column < Parts::width(first + slot)) visit(first + slot, column);
      }
    }
  }

  RL_DEVICE static void round(const typename Traits::Accumulators& acc, int subtile, int column,
                              Fragment& fragment) {
    StoreSlots<Traits>::round(&acc[subtile / Parts::kPerBlock][(Parts::first_column(subtile) + column) / 2],
                              fragment);
  }

  template <class Produce>
  RL_DEVICE void send_round(const WorkItem& work, int first, Produce&& produce) const {
    slots_.template wait_for_stores<0>();
    for_each_fragment(first, [&](int subtile, int column) {
      Fragment fragment;
      produce(subtile, column, fragment);
      slots_.write(subtile - first, column, fragment);
    });
    if constexpr (Traits::kGrouped) {
      if (work.valid_rows < Traits::kRows) [[unlikely]] {
#pragma unroll 1
        for (int slot = 0; slot < min(kSlots, Parts::kCount - first); ++slot)
          slots_.store_group_end(slot, work, Parts::place(work, warp_, first + slot));
      }
    }
    slots_.send_group([&] {
      if (slots_.sends_wide()) {
#pragma unroll
        for (int slot = 0; slot < kSlots; slot += kSlotsPerWideStore) {
          if (first + slot < Parts::kCount)
            slots_.send_wide(slot, work, Parts::place(work, warp_, first + slot));
        }
        return;
      }
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (first + slot < Parts::kCount) slots_.send(slot, work, Parts::place(work, warp_, first + slot));
      }
    });
  }

  const ConsumerWarp& warp_;
  const StoreSlots<Traits> slots_;
  Fragment held_[kHolds ? Parts::kCount - kFirstHeld : 1][kSubtileColumns / 16] = {};
  WorkItem held_work_{};
  bool holding_ = false;
};

}  // namespace ridgeline::gpu
