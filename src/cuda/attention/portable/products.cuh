// A warp's two products. Each fragment of keys or values serves all of its bands.
#pragma once

#include "cuda/attention/portable/traits.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"

namespace ridgeline::gpu::portable {

// Adds a x b^T to the eight columns from `column` on.
template <Dtype kDtype, int kCount>
RL_DEVICE void add_piece(float (&band)[kCount], int column, const uint32_t (&a)[4], const uint32_t* b) {
  float* own = band + column / 2;
  float piece[] = {own[0], own[1], own[2], own[3]};
  ptx::warp_mma<kDtype>(piece, a, b[0], b[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) own[i] = piece[i];
}

template <class Traits>
RL_DEVICE void add_scores(typename Traits::Scores (&scores)[Traits::kBands]) {
  const int lane = ptx::lane_index();
  const uint32_t queries =
      Traits::queries() + (Traits::first_row(0) + lane % 16) * Traits::kPitch + lane / 16 * 16;
  const uint32_t keys = Traits::keys() + (lane / 16 * 8 + lane % 8) * Traits::kPitch + lane / 8 % 2 * 16;
#pragma unroll
  for (int depth = 0; depth < Traits::kDepth; depth += 16) {
    uint32_t a[Traits::kBands][4];
#pragma unroll
    for (int band = 0; band < Traits::kBands; ++band)
      ptx::load_matrices(queries + 16 * band * Traits::kPitch + 2 * depth, a[band]);
#pragma unroll
    for (int key = 0; key < Traits::kKeys; key += 16) {
      uint32_t b[4];
      ptx::load_matrices(keys + key * Traits::kPitch + 2 * depth, b);
#pragma unroll
      for (int i = 0; i < 2 * Traits::kBands; ++i)
        add_piece<Traits::kDtype>(scores[i / 2], key + i % 2 * 8, a[i / 2], b + i % 2 * 2);
    }
  }
}

template <class Traits>
RL_DEVICE void add_weighted_values(const typename Traits::Scores (&weights)[Traits::kBands],
                                   typename Traits::Sums (&sums)[Traits::kBands]) {
  const int lane = ptx::lane_index();
  const uint32_t values = Traits::values() + lane % 16 * Traits::kValuePitch + lane / 16 * 16;
#pragma unroll
  for (int key = 0; key < Traits::kKeys; key += 16) {
    uint32_t a[Traits::kBands][4];
#pragma unroll
    for (int i = 0; i < 4 * Traits::kBands; ++i) {
      const float* pair = weights[i / 4] + key / 2 + i % 4 * 2;
      a[i / 4][i % 4] = ptx::round_pair<Traits::kDtype>(pair[0], pair[1]);
    }
#pragma unroll
    for (int column = 0; column < Traits::kValueDepth; column += 16) {
      uint32_t b[4];
      ptx::load_matrices_transposed(values + key * Traits::kValuePitch + 2 * column, b);
#pragma unroll
      for (int i = 0; i < 2 * Traits::kBands; ++i) {
        if (column + i % 2 * 8 < Traits::kValueDepth)
          add_piece<Traits::kDtype>(sums[i / 2], column + i % 2 * 8, a[i / 2], b + i % 2 * 2);
      }
    }
  }
}

}  // namespace ridgeline::gpu::portable
