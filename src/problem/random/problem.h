// The problems of sampling a slice of a stream of random numbers, into an array or into its sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/indices.h"
#include "core/matrix.h"
#include "core/random/hashes.h"

namespace ridgeline {

enum class Generator : uint8_t { kThreefry, kThreefryLegacy, kPhilox };

// kKeys gives a stream of uint32, two to a key.
enum class Distribution : uint8_t { kBits, kKeys, kUniform, kNormal, kBernoulli };

// The settings that select the sampling code. A kernel that is compiled for one set of them has no branches
// on them.
struct Recipe {
  Generator generator = Generator::kThreefry;
  Distribution distribution = Distribution::kBits;
  Dtype sampled = Dtype::kUint32;
  // The type that is written. It differs from the sampled type for Bernoulli's booleans, and for normals that
  // are then rounded.
  Dtype stored = Dtype::kUint32;

  bool operator==(const Recipe&) const = default;

  // The size of one output value.
  RL_HOST_DEVICE constexpr int bytes() const {
    if (stored == Dtype::kUint64 || stored == Dtype::kFloat64) return 8;
    if (stored == Dtype::kUint32) return 4;
    return stored == Dtype::kUint16 ? 2 : size_of(stored);
  }
};

struct Stream {
  Recipe recipe;
  bool offset_is_unsigned = false;
  WordPair key;
  Indices key_array;  // If present, the key is read from here instead.
  // If present, this is added to `start`. For kKeys it counts keys, and is truncated to 32 bits.
  Indices offset;
  int64_t start = 0;
  int64_t total = 0;  // The whole stream's length, on which only the legacy layout depends. 0 if unknown.
  // A uniform sample is low + span * u, in the sampled type. A Bernoulli sample is true if u < low.
  double low = 0;
  double span = 1;

  // current_key and current_start read device memory.
  RL_HOST_DEVICE WordPair current_key() const {
    if (!key_array.present()) return key;
    return {static_cast<uint32_t>(key_array[0]), static_cast<uint32_t>(key_array[1])};
  }
  RL_HOST_DEVICE uint64_t current_start() const {
    const auto added = static_cast<uint64_t>(offset.present() ? offset[0] : 0);
    const uint64_t low_word = added & 0xffffffffU;
    if (recipe.distribution == Distribution::kKeys) return start + 2 * low_word;
    return start + (offset_is_unsigned ? low_word : added);
  }
};

template <class Visit>
void for_each_address(Stream& stream, Visit&& visit) {
  auto& [recipe, offset_is_unsigned, key, key_array, offset, start, total, low, span] = stream;
  for (Indices* array : {&key_array, &offset}) visit(array->data);
}

// The output is a batch of rows, each of `length` consecutive elements of the stream.
struct RandomProblem {
  Stream stream;
  int64_t length = 0;
  BatchIndex rows{1, 1};
  BatchIndex index_strides;
  std::byte* out = nullptr;
  int64_t step = 0;  // The stride along a row. It and the strides between rows, below, are in bytes.
  BatchIndex row_steps;

  RL_HOST_DEVICE int64_t first_index(BatchIndex row) const {
    return row.outer * index_strides.outer + row.inner * index_strides.inner;
  }
  RL_HOST_DEVICE std::byte* row_address(BatchIndex row) const {
    return out + row.outer * row_steps.outer + row.inner * row_steps.inner;
  }
};

template <class Visit>
void for_each_address(RandomProblem& problem, Visit&& visit) {
  auto& [stream, length, rows, index_strides, out, step, row_steps] = problem;
  for_each_address(stream, visit);
  visit(out);
}

// The sum of `length` normal samples. The result has their output type.
struct RandomSumProblem {
  Stream stream;
  int64_t length = 0;
  std::byte* out = nullptr;
};

template <class Visit>
void for_each_address(RandomSumProblem& problem, Visit&& visit) {
  auto& [stream, length, out] = problem;
  for_each_address(stream, visit);
  visit(out);
}

}  // namespace ridgeline
