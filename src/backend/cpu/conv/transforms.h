// The three transforms of Winograd's F(4x4, 3x3), at the points 0, +-3/4, +-3/2 and infinity, which lose
// fewer bits than the usual whole numbers.
#pragma once

#include <array>
#include <cstring>

#include "backend/cpu/conv/winograd_layout.h"
#include "backend/cpu/vectorised.h"

namespace ridgeline::winograd {

inline constexpr float kNear = 0.75F;
inline constexpr float kFar = 1.5F;
inline constexpr float kNear2 = kNear * kNear;
inline constexpr float kFar2 = kFar * kFar;

struct InputTransform {
  static constexpr int kFrom = kPatch;
  static constexpr int kTo = kPatch;

  template <class Lanes>
  static std::array<Lanes, kTo> apply(const std::array<Lanes, kFrom>& d) {
    const Lanes near_even = d[4] - kFar2 * d[2];
    const Lanes near_odd = kNear * (d[3] - kFar2 * d[1]);
    const Lanes far_even = d[4] - kNear2 * d[2];
    const Lanes far_odd = kFar * (d[3] - kNear2 * d[1]);
    return {kNear2 * kFar2 * d[0] - (kNear2 + kFar2) * d[2] + d[4],
            near_even + near_odd,
            near_even - near_odd,
            far_even + far_odd,
            far_even - far_odd,
            kNear2 * kFar2 * d[1] - (kNear2 + kFar2) * d[3] + d[5]};
  }
};

struct FilterTransform {
  static constexpr int kFrom = 3;
  static constexpr int kTo = kPatch;

  template <class Lanes>
  static std::array<Lanes, kTo> apply(const std::array<Lanes, kFrom>& g) {
    constexpr float kNearFactor = 1 / (2 * kNear2 * (kNear2 - kFar2));
    constexpr float kFarFactor = 1 / (2 * kFar2 * (kFar2 - kNear2));
    const Lanes near_even = g[0] + kNear2 * g[2];
    const Lanes far_even = g[0] + kFar2 * g[2];
    return {1 / (kNear2 * kFar2) * g[0],
            kNearFactor * (near_even + kNear * g[1]),
            kNearFactor * (near_even - kNear * g[1]),
            kFarFactor * (far_even + kFar * g[1]),
            kFarFactor * (far_even - kFar * g[1]),
            g[2]};
  }
};

struct OutputTransform {
  static constexpr int kFrom = kPatch;
  static constexpr int kTo = kTile;

  template <class Lanes>
  static std::array<Lanes, kTo> apply(const std::array<Lanes, kFrom>& m) {
    const Lanes near_even = m[1] + m[2];
    const Lanes near_odd = m[1] - m[2];
    const Lanes far_even = m[3] + m[4];
    const Lanes far_odd = m[3] - m[4];
    return {m[0] + near_even + far_even, kNear * near_odd + kFar * far_odd,
            kNear2 * near_even + kFar2 * far_even, kNear * kNear2 * near_odd + kFar * kFar2 * far_odd + m[5]};
  }
};

template <int kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(float))]] = float;
};

// A square tile in memory, each element of which is a contiguous array of floats.
template <class Float>
struct Square {
  Float* first;
  int64_t row_stride;
  int64_t column_stride;
};

template <class Transform, int kLanes>
void transform_lanes(Square<const float> from, Square<float> to, int count) {
  using Lanes = typename VectorOf<kLanes>::Type;
  for (int lane = 0; lane < count; lane += kLanes) {
    std::array<std::array<Lanes, Transform::kFrom>, Transform::kTo> halfway;
    for (int x = 0; x < Transform::kFrom; ++x) {
      std::array<Lanes, Transform::kFrom> column;
      for (int y = 0; y < Transform::kFrom; ++y)
        std::memcpy(&column[y], from.first + y * from.row_stride + x * from.column_stride + lane,
                    sizeof(Lanes));
      const auto transformed = Transform::apply(column);
      for (int y = 0; y < Transform::kTo; ++y) halfway[y][x] = transformed[y];
    }
    for (int y = 0; y < Transform::kTo; ++y) {
      const auto row = Transform::apply(halfway[y]);
      for (int x = 0; x < Transform::kTo; ++x)
        std::memcpy(to.first + y * to.row_stride + x * to.column_stride + lane, &row[x], sizeof(Lanes));
    }
  }
}

// Applies the transform along H and then along W, to each of `count` floats. `count` is rounded up to whole
// vectors.
template <class Transform>
void transform(Square<const float> from, Square<float> to, int count) {
  const int lanes = cpu::microkernels().front()->lanes;
  cpu::vectorised([=] {
    if (lanes == 16) return transform_lanes<Transform, 16>(from, to, count);
    if (lanes == 8) return transform_lanes<Transform, 8>(from, to, count);
    transform_lanes<Transform, 4>(from, to, count);
  });
}

}  // namespace ridgeline::winograd
