// A warp's operands for one step along K, on their way from a stage to the tensor cores.
#pragma once

#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/sm80/gemm/traits.cuh"

namespace ridgeline::gpu::portable {

template <class Traits>
struct Fragments {
  uint32_t a[Traits::kH][4];
  uint32_t b[Traits::kW / 2][4];  // Two pieces in each.

  RL_DEVICE void load_a(uint32_t stage, int step) {
    const int lane = ptx::lane_index();
    const uint32_t own = swizzled<Traits::kDepthBytes>(Traits::warp_row() + lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < Traits::kH; ++i) {
      ptx::load_matrices(stage + (own ^ step * kStepBytes) + 16 * i * Traits::kDepthBytes, a[i]);
      round_if_tf32(a[i]);
    }
  }

  RL_DEVICE void load_b(uint32_t stage, int step) {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int j = 0; j < Traits::kW / 2; ++j) {
      if constexpr (Traits::kLoadKind == LoadKind::kTransposedB) {
        constexpr int kRowBytes = 2 * Traits::kColumns;
        const uint32_t own = swizzled<kRowBytes>(lane % 16, Traits::warp_column() / 8 + lane / 16);
        ptx::load_matrices_transposed(
            stage + Traits::kBOffset + (own ^ j * kStepBytes) + 16 * step * kRowBytes, b[j]);
      } else {
        const uint32_t own =
            swizzled<Traits::kDepthBytes>(Traits::warp_column() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
        ptx::load_matrices(
            stage + Traits::kBOffset + (own ^ step * kStepBytes) + 16 * j * Traits::kDepthBytes, b[j]);
        round_if_tf32(b[j]);
      }
    }
  }

  // Back and forth, so that each mma shares an operand with the one before.
  RL_DEVICE void multiply(typename Traits::Accumulators& acc) const {
#pragma unroll
    for (int j = 0; j < Traits::kW; ++j) {
#pragma unroll
      for (int turn = 0; turn < Traits::kH; ++turn) {
        const int i = j % 2 == 0 ? turn : Traits::kH - 1 - turn;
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
