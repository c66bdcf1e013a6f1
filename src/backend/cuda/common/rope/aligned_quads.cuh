// How a GPU loads and stores the units of a head that it rotates.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "problem/rope/head.h"

namespace ridgeline::gpu {

// Moves whole, aligned quads. It upcasts a value only when that is used, so that all loads are in flight
// together.
template <Dtype kDtype>
struct AlignedQuads {
  static constexpr bool kAreNeighbours = false;
  static constexpr int kSize = size_of(kDtype);

  struct Quad : Words<4 * kSize> {
    RL_DEVICE float operator[](int i) const {
      return upcast(this->words[i * kSize / 4] >> i * kSize % 4 * 8, kDtype);
    }
  };

  RL_DEVICE static Quad load(const Matrix& row, int column, int length) {
    return length > 0 ? read_at<Quad>(row.data + column * kSize) : Quad{};
  }
  RL_DEVICE static void store(const Matrix& row, int column, int length, const float* values) {
    Quad quad{};
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.words[i * kSize / 4] |= round_to(values[i], kDtype) << i * kSize % 4 * 8;
    if (length > 0) write_at(row.data + column * kSize, quad);
  }
};

// With interleaved pairs, a unit's two quads are neighbours. Moved apart, each would fill half of every
// sector.
template <Dtype kDtype>
struct NeighbouringQuads : AlignedQuads<kDtype> {
  static_assert(size_of(kDtype) == 2);
  static constexpr bool kAreNeighbours = true;
  using Quad = typename AlignedQuads<kDtype>::Quad;

  RL_DEVICE static void load_both(const Matrix& row, int column, int length, Quad (&quads)[2]) {
    const auto both = length > 0 ? read_at<Words<16>>(row.data + 2 * column) : Words<16>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) quads[i / 2].words[i % 2] = both.words[i];
  }
  RL_DEVICE static void store_both(const Matrix& row, int column, int length, const float* values) {
    Words<16> both{};
#pragma unroll
    for (int i = 0; i < 4; ++i) both.words[i] = ptx::round_pair<kDtype>(values[2 * i], values[2 * i + 1]);
    if (length > 0) write_at(row.data + 2 * column, both);
  }
};

}  // namespace ridgeline::gpu
