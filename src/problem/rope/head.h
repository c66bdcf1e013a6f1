// The arithmetic of rotary position embedding (RoPE) on one head, for every back end.
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/matrix.h"

namespace ridgeline {

// The first `turned` values of a head are rotated in pairs: (i, i + turned / 2), or (2i, 2i + 1) if they are
// interleaved. The tables have a column for each pair, or with `full_tables` for each value.
struct Rotation {
  int turned = 0;
  bool interleaved = false;
  bool full_tables = false;
  // These two are for a head that is first normalised.
  float epsilon = 0;
  float weight_offset = 0;
};

// Each matrix is a single row. `norm` is the weight of an RMS norm, and is optional.
struct Head {
  Matrix x;
  Matrix out;
  Matrix cos;
  Matrix sin;
  Matrix norm;
  int columns;
  int turned;

  // A head is processed in units of four pairs.
  RL_HOST_DEVICE int units() const { return ceil_div(turned, 8) + ceil_div(columns - turned, 8); }
};

// Moves up to four neighbouring values of any dtype and stride.
struct StridedQuads {
  struct Quad {
    float values[4] = {};
    RL_HOST_DEVICE float operator[](int i) const { return values[i]; }
  };

  RL_HOST_DEVICE static Quad load(const Matrix& row, int column, int length) {
    Quad quad;
    for (int i = 0; i < 4; ++i) quad.values[i] = i < length ? row.load({}, 0, column + i) : 0;
    return quad;
  }
  RL_HOST_DEVICE static void store(const Matrix& row, int column, int length, const float* values) {
    for (int i = 0; i < 4; ++i) {
      if (i < length) row.store({}, 0, column + i, values[i]);
    }
  }
};

// A unit's two quads. Its constructor issues every load that it needs, so it may be written in place.
template <class Quads, class TableQuads>
class HeadUnit {
 public:
  RL_HOST_DEVICE HeadUnit(const Head& head, const Rotation& rotation, int index)
      : turns_(8 * index < head.turned) {
    const int pairs = head.turned / 2;
    const bool apart = turns_ && !rotation.interleaved;
    const int first = turns_ ? 8 * index : head.turned + 8 * index - round_up(head.turned, 8);
    const int pairs_left = turns_ ? pairs - 4 * index : 0;
    for (int half = 0; half < 2; ++half) {
      const int column = apart ? 4 * index + half * pairs : first + 4 * half;
      const int length = apart ? pairs_left : (turns_ ? head.turned : head.columns) - column;
      columns_[half] = column;
      lengths_[half] = length;
      x_[half] = Quads::load(head.x, column, length);
      weights_[half] = Quads::load(head.norm, column, head.norm.present() ? length : 0);
      const int entry = rotation.full_tables ? column : 4 * index;
      const int entries = turns_ && rotation.full_tables ? length : pairs_left;
      cos_[half] = TableQuads::load(head.cos, entry, entries);
      sin_[half] = TableQuads::load(head.sin, entry, entries);
    }
  }

  // The same unit of another head, which has this one's tables and norm.
  RL_HOST_DEVICE HeadUnit of(const Head& other) const {
    HeadUnit unit = *this;
    for (int half = 0; half < 2; ++half) unit.x_[half] = Quads::load(other.x, columns_[half], lengths_[half]);
    return unit;
  }

  RL_HOST_DEVICE float sum_of_squares() const {
    float sum = 0;
    for (int i = 0; i < 8; ++i) sum = fmaf(x_[i / 4][i % 4], x_[i / 4][i % 4], sum);
    return sum;
  }

  // `squares` is the sum over the whole head.
  RL_HOST_DEVICE void write(const Head& head, const Rotation& rotation, float squares) const {
    const float factor =
        head.norm.present()
            ? inverse_root(squares * (1 / static_cast<float>(head.columns)) + rotation.epsilon)
            : 1;
    float values[8];
    for (int i = 0; i < 8; ++i) {
      values[i] = x_[i / 4][i % 4];
      if (head.norm.present()) values[i] *= factor * (weights_[i / 4][i % 4] + rotation.weight_offset);
    }
    if (turns_ && rotation.interleaved) turn<1>(rotation, values);
    if (turns_ && !rotation.interleaved) turn<4>(rotation, values);
    for (int half = 0; half < 2; ++half)
      Quads::store(head.out, columns_[half], lengths_[half], values + 4 * half);
  }

 private:
  RL_HOST_DEVICE static float inverse_root(float value) {
#ifdef __CUDA_ARCH__
    return rsqrtf(value);
#else
    return 1 / sqrtf(value);
#endif
  }

  // A pair's two values are kDistance apart in `values`.
  template <int kDistance>
  RL_HOST_DEVICE void turn(const Rotation& rotation, float (&values)[8]) const {
    for (int pair = 0; pair < 4; ++pair) {
      const auto entry = [&](const auto& table, int i) {
        return rotation.full_tables ? table[i / 4][i % 4] : table[0][pair];
      };
      const int low = kDistance == 1 ? 2 * pair : pair;
      const int high = low + kDistance;
      const float first = values[low];
      values[low] = first * entry(cos_, low) - values[high] * entry(sin_, low);
      values[high] = values[high] * entry(cos_, high) + first * entry(sin_, high);
    }
  }

  bool turns_;
  int columns_[2];
  int lengths_[2];
  typename Quads::Quad x_[2];
  typename Quads::Quad weights_[2];
  typename TableQuads::Quad cos_[2];
  typename TableQuads::Quad sin_[2];
};

}  // namespace ridgeline
