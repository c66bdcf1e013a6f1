// A consumer's two products, and its side of the rings that feed them.
#pragma once

#include "cuda/attention/traits.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ridgeline::gpu {

inline constexpr int kMmaDepth16 = 16;  // Of one wgmma on 16-bit values.

// One lane of each consumer warp releases a stage that only wgmma has read.
RL_DEVICE void release_by_warp(Ring& ring, int lane) {
  if (lane == 0) ring.empty(ring.stage()).arrive();
  ring.advance();
}

// Queries times keys.
template <class Traits>
class ScoreProduct {
 public:
  RL_DEVICE explicit ScoreProduct(const ThreadPlace& place) : place_(place) {}

  RL_DEVICE void begin_tile() {
    queries_.wait_until_full();
    if constexpr (Traits::kHoldsQueries) {
      const int row = place_.warp_row + place_.lane % kWarpRows;
      const uint32_t own = ptx::shared_address(queries_.data()) + row * kStageDepthBytes +
                           (place_.lane / kWarpRows ^ row % 8) * sizeof(uint4);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::load_matrices((own ^ offset_of(step, 0)) + step / kStepsInSlab * Traits::kQuerySlabBytes,
                           held_[step]);
      // Nothing has used these registers yet, so TMA could otherwise overtake the loads.
      fence_async_proxy();
      queries_.empty(queries_.stage()).arrive();
      queries_.advance();
    }
  }

  RL_DEVICE void wait_for_keys() const { keys_.wait_until_full(); }

  RL_DEVICE void issue(typename Traits::Scores& scores) const {
    const uint32_t queries = ptx::tile_origin(
        ptx::shared_address(queries_.data()) + place_.consumer * kMmaRows * kStageDepthBytes, 0);
    const uint32_t keys = ptx::tile_origin(ptx::shared_address(keys_.data()), 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b =
          ptx::swizzled_descriptor(ptx::advanced(keys, offset_of(step, Traits::kKeySlabBytes)));
      if constexpr (Traits::kHoldsQueries) {
        ptx::RegisterWgmma<Traits::kDtype, Traits::kKeys>::issue(scores, held_[step], b, step > 0);
      } else {
        const uint64_t a =
            ptx::swizzled_descriptor(ptx::advanced(queries, offset_of(step, Traits::kQuerySlabBytes)));
        ptx::Wgmma<Traits::kDtype, Traits::kKeys>::template issue<false, false>(scores, a, b, step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Once the product has finished.
  RL_DEVICE void release(bool ends_tile) {
    release_by_warp(keys_, place_.lane);
    if (!Traits::kHoldsQueries && ends_tile) release_by_warp(queries_, place_.lane);
  }

 private:
  static constexpr int kSteps = Traits::kDepth / kMmaDepth16;
  static constexpr int kStepsInSlab = kSlabColumns / kMmaDepth16;

  RL_DEVICE static constexpr int offset_of(int step, int slab_bytes) {
    return step / kStepsInSlab * slab_bytes + step % kStepsInSlab * kMmaDepth16 * 2;
  }

  const ThreadPlace& place_;
  Ring queries_ = Traits::query_ring();
  Ring keys_ = Traits::key_ring();
  uint32_t held_[Traits::kHoldsQueries ? kSteps : 1][4] = {};
};

// Weights times values.
template <class Traits>
class ValueProduct {
 public:
  RL_DEVICE explicit ValueProduct(const ThreadPlace& place) : place_(place) {}

  // The layout of wgmma's result is that of its first operand, so rounding is all that it takes.
  RL_DEVICE void take(const typename Traits::Scores& weights, bool begins_tile) {
    adds_ = !begins_tile;
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 4; ++i)
      weights_[i / 4][i % 4] = ptx::round_pair<Traits::kDtype>(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
    for (auto& fragment : weights_) ptx::pin_registers(fragment);
  }

  RL_DEVICE void wait_for_values() const { values_.wait_until_full(); }

  RL_DEVICE void issue(typename Traits::Sums& sums) const {
    const uint32_t values = ptx::tile_origin(ptx::shared_address(values_.data()), Traits::kKeySlabBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::RegisterWgmma<Traits::kDtype, Traits::kValueDepth>::template issue<true>(
          sums, weights_[step],
          ptx::swizzled_descriptor(ptx::advanced(values, step * kMmaDepth16 * kStageDepthBytes)),
          step > 0 || adds_);
    }
    ptx::wgmma_commit();
  }

  RL_DEVICE void release() { release_by_warp(values_, place_.lane); }

 private:
  static constexpr int kSteps = Traits::kKeys / kMmaDepth16;

  const ThreadPlace& place_;
  Ring values_ = Traits::value_ring();
  uint32_t weights_[kSteps][4] = {};
  bool adds_ = false;
};

}  // namespace ridgeline::gpu
