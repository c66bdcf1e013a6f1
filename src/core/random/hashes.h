// Threefry and Philox, the counter-based generators of Salmon, Moraes, Dror and Shaw, "Parallel random
// numbers: as easy as 1, 2, 3".
#pragma once

#include <cmath>
#include <cstdint>

#include "core/host_device.h"

namespace ridgeline {

// The default `Arithmetic`. A back end may substitute faster instructions that give the same bits.
struct PlainArithmetic {
  RL_HOST_DEVICE static uint32_t add(uint32_t a, uint32_t b) { return a + b; }
  RL_HOST_DEVICE static float root_of_normal(float x) { return sqrtf(x); }
};

struct WordPair {
  uint32_t first = 0;
  uint32_t second = 0;
};

struct WordQuad {
  uint32_t words[4];
};

RL_HOST_DEVICE WordPair high_and_low(uint64_t number) {
  return {static_cast<uint32_t>(number >> 32), static_cast<uint32_t>(number)};
}

template <class Arithmetic, int... kRotations>
RL_HOST_DEVICE void threefry_rounds(WordPair& state, uint32_t first_key, uint32_t second_key) {
  uint32_t& a = state.first;
  uint32_t& b = state.second;
  ((a = Arithmetic::add(a, b), b = (b << kRotations | b >> (32 - kRotations)) ^ a), ...);
  a = Arithmetic::add(a, first_key);
  b = Arithmetic::add(b, second_key);
}

// Threefry2x32-20.
template <class Arithmetic = PlainArithmetic>
RL_HOST_DEVICE WordPair threefry(WordPair key, WordPair counter) {
  const uint32_t parity = key.first ^ key.second ^ 0x1bd11bdaU;
  WordPair state{counter.first + key.first, counter.second + key.second};
  threefry_rounds<Arithmetic, 13, 15, 26, 6>(state, key.second, parity + 1);
  threefry_rounds<Arithmetic, 17, 29, 16, 24>(state, parity, key.first + 2);
  threefry_rounds<Arithmetic, 13, 15, 26, 6>(state, key.first, key.second + 3);
  threefry_rounds<Arithmetic, 17, 29, 16, 24>(state, key.second, parity + 4);
  threefry_rounds<Arithmetic, 13, 15, 26, 6>(state, parity, key.first + 5);
  return state;
}

// Philox4x32-10. The rounds are unrolled by template recursion, so that a loop around them vectorises.
template <int kRoundsLeft = 10>
RL_HOST_DEVICE WordQuad philox(WordPair key, WordQuad counter) {
  const WordPair left = high_and_low(uint64_t{0xd2511f53U} * counter.words[0]);
  const WordPair right = high_and_low(uint64_t{0xcd9e8d57U} * counter.words[2]);
  const WordQuad mixed{{right.first ^ counter.words[1] ^ key.first, right.second,
                        left.first ^ counter.words[3] ^ key.second, left.second}};
  if constexpr (kRoundsLeft > 1) {
    return philox<kRoundsLeft - 1>({key.first + 0x9e3779b9U, key.second + 0xbb67ae85U}, mixed);
  } else {
    return mixed;
  }
}

}  // namespace ridgeline
