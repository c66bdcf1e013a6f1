// A warp's QK and PV GEMMs, with mma.sync. Each fragment of K or V serves all of the warp's bands of rows.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/sm80/attention/traits.cuh"

namespace ridgeline::gpu::portable {

// Adds a x b^T to the eight columns from `column` on.
template <Dtype kDtype, int kCount>
RL_DEVICE void mma_8_columns(float (&band)[kCount], int column, const uint32_t (&a)[4], const uint32_t* b) {
  float* own = band + column / 2;
  float fragment[] = {own[0], own[1], own[2], own[3]};
  ptx::warp_mma<kDtype>(fragment, a, b[0], b[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) own[i] = fragment[i];
}

template <class Traits>
RL_DEVICE void qk_gemm(typename Traits::Scores (&scores)[Traits::kBands]) {
  const int lane = ptx::lane_index();
  const uint32_t queries =
      Traits::queries() + (Traits::first_row(0) + lane % 16) * Traits::kPitch + lane / 16 * 16;
  const uint32_t keys = Traits::keys() + (lane / 16 * 8 + lane % 8) * Traits::kPitch + lane / 8 % 2 * 16;
#pragma unroll
  for (int head_dim = 0; head_dim < Traits::kHeadDim; head_dim += 16) {
    uint32_t a[Traits::kBands][4];
#pragma unroll
    for (int band = 0; band < Traits::kBands; ++band)
      ptx::load_matrices(queries + 16 * band * Traits::kPitch + 2 * head_dim, a[band]);
#pragma unroll
    for (int key = 0; key < Traits::kKeys; key += 16) {
      uint32_t b[4];
      ptx::load_matrices(keys + key * Traits::kPitch + 2 * head_dim, b);
#pragma unroll
      for (int i = 0; i < 2 * Traits::kBands; ++i)
        mma_8_columns<Traits::kDtype>(scores[i / 2], key + i % 2 * 8, a[i / 2], b + i % 2 * 2);
    }
  }
}

template <class Traits>
RL_DEVICE void pv_gemm(const typename Traits::Scores (&probabilities)[Traits::kBands],
                       typename Traits::Accumulators (&acc)[Traits::kBands]) {
  const int lane = ptx::lane_index();
  const uint32_t values = Traits::values() + lane % 16 * Traits::kValuePitch + lane / 16 * 16;
#pragma unroll
  for (int key = 0; key < Traits::kKeys; key += 16) {
    uint32_t a[Traits::kBands][4];
#pragma unroll
    for (int i = 0; i < 4 * Traits::kBands; ++i) {
      const float* pair = probabilities[i / 4] + key / 2 + i % 4 * 2;
      a[i / 4][i % 4] = ptx::round_pair<Traits::kDtype>(pair[0], pair[1]);
    }
#pragma unroll
    for (int column = 0; column < Traits::kHeadDimV; column += 16) {
      uint32_t b[4];
      ptx::load_matrices_transposed(values + key * Traits::kValuePitch + 2 * column, b);
#pragma unroll
      for (int i = 0; i < 2 * Traits::kBands; ++i) {
        if (column + i % 2 * 8 < Traits::kHeadDimV)
          mma_8_columns<Traits::kDtype>(acc[i / 2], column + i % 2 * 8, a[i / 2], b + i % 2 * 2);
      }
    }
  }
}

}  // namespace ridgeline::gpu::portable
