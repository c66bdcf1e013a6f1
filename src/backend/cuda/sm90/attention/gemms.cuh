// A consumer's QK and PV GEMMs, and its side of the Q, K and V pipelines.
#pragma once

#include "backend/cuda/common/attention/online_softmax.cuh"
#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/attention/traits.cuh"

namespace ridgeline::gpu {

inline constexpr int kMmaK16 = 16;  // The K of one wgmma on 16-bit values.

// One lane of each consumer warp releases a stage that only wgmma has read.
RL_DEVICE void release_by_warp(Pipeline& pipeline, int lane) {
  if (lane == 0) pipeline.empty(pipeline.stage()).arrive();
  pipeline.advance();
}

// This does the job of ptx::pin_registers, whose loop makes nvcc leave attention's larger arrays in local
// memory.
template <int kCount>
RL_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = ptx::opaque_copy(values[i]);
}

// The first GEMM: scores = Q K^T.
template <class Traits>
class QkGemm {
 public:
  RL_DEVICE QkGemm(const AttentionParams& params, const ThreadPlace& place)
      : params_(params), place_(place) {}

  RL_DEVICE void begin_tile(const AttentionWork& work) {
    queries_.consumer_wait();
    if constexpr (Traits::kHoldsQueries) {
      const int row = place_.warp_row + place_.lane % kWarpRows;
      const uint32_t own = ptx::shared_address(queries_.data()) + row * kStageKBytes +
                           (place_.lane / kWarpRows ^ row % 8) * sizeof(uint4);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::load_matrices((own ^ offset_of(step, 0)) + step / kStepsInAtom * Traits::kQueryAtomBytes,
                           held_[step]);
      // Nothing has used these registers yet, so without a fence TMA's next write could overtake the loads.
      fence_async_proxy();
      queries_.empty(queries_.stage()).arrive();
      queries_.advance();
    }
    if constexpr (Traits::kFp8Scores) read_scales(work);
  }

  // What the GEMM's results must be multiplied by, in a block whose scores are not adjusted.
  RL_DEVICE ScoreScale scale() const {
    if constexpr (Traits::kFp8Scores) return ScoreScale::of(scales_[0], scales_[1]);
    return params_.folded_scale;
  }

  RL_DEVICE void wait_for_keys() const { keys_.consumer_wait(); }

  RL_DEVICE void issue(typename Traits::Scores& scores) const {
    const uint32_t queries =
        ptx::tile_origin(ptx::shared_address(queries_.data()) + place_.consumer * kMmaRows * kStageKBytes, 0);
    const uint32_t keys = ptx::tile_origin(ptx::shared_address(keys_.data()), 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b =
          ptx::swizzled_descriptor(ptx::advanced(keys, offset_of(step, Traits::kKeyAtomBytes)));
      if constexpr (Traits::kHoldsQueries) {
        ptx::RegisterWgmma<Traits::kKeyDtype, Traits::kKeys>::issue(scores, held_[step], b, step > 0);
      } else {
        const uint64_t a =
            ptx::swizzled_descriptor(ptx::advanced(queries, offset_of(step, Traits::kQueryAtomBytes)));
        ptx::Wgmma<Traits::kDtype, Traits::kKeys>::template issue<false, false>(scores, a, b, step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Releases the stages that the GEMM has read. It must have finished.
  RL_DEVICE void release(bool ends_tile) {
    release_by_warp(keys_, place_.lane);
    if (!Traits::kHoldsQueries && ends_tile) release_by_warp(queries_, place_.lane);
  }

 private:
  static constexpr int kSteps = Traits::kHeadDim / kMmaK16;
  static constexpr int kStepsInAtom = kAtomColumns / kMmaK16;

  RL_DEVICE static constexpr int offset_of(int step, int atom_bytes) {
    return step / kStepsInAtom * atom_bytes + step % kStepsInAtom * kMmaK16 * 2;
  }

  // A row whose scale is negative is negated instead, and one whose scale is NaN is made NaN.
  RL_DEVICE void read_scales(const AttentionWork& work) {
    const AttentionProblem& problem = params_.problem;
    const ThreadPlace place = place_.anew();
    const float of_keys = problem.scale * problem.k_scales.load({work.batch, work.kv_head}, 0, 0);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [query, head] = params_.scheduler.row_of(work, place.row(h));
      const float scale = of_keys * problem.q_scales.load({work.batch, head},
                                                          work.first_query + min(query, work.queries - 1), 0);
      scales_[h] = positive_scale(scale);
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        uint32_t& codes = held_[i / 2][i % 2 * 2 + h];
        codes = (codes ^ (scale < 0 ? 0x80808080U : 0)) | (std::isnan(scale) ? ~0U : 0);
      }
    }
#pragma unroll
    for (auto& fragment : held_) ptx::pin_registers(fragment);
  }

  const AttentionParams& params_;
  const ThreadPlace& place_;
  float scales_[2] = {};
  Pipeline queries_ = Traits::query_pipeline();
  Pipeline keys_ = Traits::key_pipeline();
  uint32_t held_[Traits::kHoldsQueries ? kSteps : 1][4] = {};
};

// The second GEMM: accumulators += P V.
template <class Traits>
class PvGemm {
 public:
  // The GEMM takes V's columns from `first_column` on.
  RL_DEVICE explicit PvGemm(const ThreadPlace& place, int first_column = 0)
      : place_(place), first_column_(first_column) {}

  // Takes the probabilities as the next A operand. wgmma's accumulators have the layout of its A operand, so
  // they need only rounding.
  RL_DEVICE void take(const typename Traits::Scores& probabilities, bool begins_tile) {
    adds_ = !begins_tile;
#pragma unroll
    for (int i = 0; i < Traits::kKeys / 4; ++i)
      probabilities_[i / 4][i % 4] =
          ptx::round_pair<Traits::kDtype>(probabilities[2 * i], probabilities[2 * i + 1]);
#pragma unroll
    for (auto& fragment : probabilities_) ptx::pin_registers(fragment);
  }

  // Takes probabilities that are already rounded. `load(step)` gives one wgmma's.
  template <class Load>
  RL_DEVICE void take_rounded(Load&& load, bool begins_tile) {
    adds_ = !begins_tile;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = load(step);
      probabilities_[step][0] = words.x;
      probabilities_[step][1] = words.y;
      probabilities_[step][2] = words.z;
      probabilities_[step][3] = words.w;
      ptx::pin_registers(probabilities_[step]);
    }
  }

  RL_DEVICE void wait_for_values() const { values_.consumer_wait(); }

  RL_DEVICE void issue(typename Traits::Accumulators& acc) const {
    const uint32_t values = ptx::tile_origin(
        ptx::shared_address(values_.data()) + first_column_ / kAtomColumns * Traits::kKeyAtomBytes,
        Traits::kKeyAtomBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int column = 0; column < Traits::kHeadDimV; column += kMmaColumns) {
        const int offset = step * kMmaK16 * kStageKBytes + column / kAtomColumns * Traits::kKeyAtomBytes;
        ptx::RegisterWgmma<Traits::kDtype, kMmaColumns>::template issue<true>(
            reinterpret_cast<float (&)[kMmaColumns / 2]>(acc[column / 2]), probabilities_[step],
            ptx::swizzled_descriptor(ptx::advanced(values, offset)), step > 0 || adds_);
      }
    }
    ptx::wgmma_commit();
  }

  RL_DEVICE void release() { release_by_warp(values_, place_.lane); }

 private:
  static constexpr int kSteps = Traits::kKeys / kMmaK16;
  // One wgmma must fit the registers that a thread is launched with, of which a wide tile has 128.
  static constexpr int kMmaColumns = Traits::kHeadDimV / (Traits::kWide ? 2 : 1);

  const ThreadPlace& place_;
  const int first_column_;
  Pipeline values_ = Traits::value_pipeline();
  uint32_t probabilities_[kSteps][4] = {};
  bool adds_ = false;
};

}  // namespace ridgeline::gpu
