// How a GPU loads and stores the units of a head that it rotates.
#pragma once

#include "backend/cuda/common/quantize/vector.cuh"
#include "problem/rope/head.h"

namespace ridgeline::gpu {

// Moves whole, aligned quads. It upcasts a value only when that is used, so that all loads are in flight
// together.
template <Dtype kDtype>
struct AlignedQuads {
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

}  // namespace ridgeline::gpu
