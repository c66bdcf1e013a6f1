// A warp's mma.sync fragments for one step along K, and how ldmatrix loads them from a stage.
#pragma once

#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/sm80/gemm/traits.cuh"

namespace ridgeline::gpu::portable {

template <class Traits>
struct Fragments {
  uint32_t a[Traits::kMmasM][4];
  uint32_t b[Traits::kMmasN / 2][4];  // Each holds the fragments of two mmas.

  RL_DEVICE void load_a(uint32_t stage, int step) {
    const int lane = ptx::lane_index();
    const uint32_t own = swizzled<Traits::kAStageKBytes>(Traits::warp_row() + lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < Traits::kMmasM; ++i) {
      ptx::load_matrices(stage + (own ^ step * kStepBytes) + 16 * i * Traits::kAStageKBytes, a[i]);
      round_if_tf32(a[i]);
    }
  }

  RL_DEVICE void load_b(uint32_t stage, int step) {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int j = 0; j < Traits::kMmasN / 2; ++j) {
      if constexpr (Traits::kLoadKind == LoadKind::kTransposedB) {
        constexpr int kRowBytes = 2 * Traits::kColumns;
        const uint32_t own = swizzled<kRowBytes>(lane % 16, Traits::warp_column() / 8 + lane / 16);
        ptx::load_matrices_transposed(
            stage + Traits::kBOffset + (own ^ j * kStepBytes) + 16 * step * kRowBytes, b[j]);
      } else {
        const uint32_t own =
            swizzled<Traits::kAStageKBytes>(Traits::warp_column() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
        ptx::load_matrices(
            stage + Traits::kBOffset + (own ^ step * kStepBytes) + 16 * j * Traits::kAStageKBytes, b[j]);
        round_if_tf32(b[j]);
      }
    }
  }

  // The order is serpentine, so that each mma shares an operand with the one before.
  RL_DEVICE void multiply(typename Traits::Accumulators& acc) const {
#pragma unroll
    for (int j = 0; j < Traits::kMmasN; ++j) {
#pragma unroll
      for (int visited = 0; visited < Traits::kMmasM; ++visited) {
        const int i = j % 2 == 0 ? visited : Traits::kMmasM - 1 - visited;
        ptx::warp_mma<Traits::kDtype>(acc[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

 private:
  RL_DEVICE static void round_if_tf32(uint32_t (&words)[4]) {
    if constexpr (Traits::kDtype == Dtype::kFloat32) {
#pragma unroll
      for (uint32_t& word : words) word = ptx::round_to_tf32(word);
    }
  }
};

}  // namespace ridgeline::gpu::portable
