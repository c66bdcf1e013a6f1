// Drawing a slice of a stream of random numbers, into an array or into its sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/indices.h"
#include "core/matrix.h"
#include "core/random/hashes.h"

namespace ridgeline {

enum class Generator : uint8_t { kThreefry, kThreefryLegacy, kPhilox };

// A stream of keys is one of uint32, two to a key.
enum class Distribution : uint8_t { kBits, kKeys, kUniform, kNormal, kBernoulli };

// What chooses the code. A kernel that is compiled for one recipe loses every branch.
struct Recipe {
  Generator generator = Generator::kThreefry;
  Distribution distribution = Distribution::kBits;
  Dtype drawn = Dtype::kUint32;
  Dtype stored = Dtype::kUint32;  // Differs for Bernoulli's booleans, and for normals that are then rounded.

  bool operator==(const Recipe&) const = default;

  // Of a stored value.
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
  Indices key_array;  // If present, it holds the key.
  Indices offset;     // If present, it adds to `start`. For keys it counts keys, and is cut to 32 bits.
  int64_t start = 0;
  int64_t total = 0;  // The whole stream's length, on which only the legacy layout depends. 0 if unknown.
  // A uniform number is low + span * u, in the drawn type. Bernoulli's is true if u < low.
  double low = 0;
  double span = 1;

  // These two read the device's memory.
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

// Runs of consecutive elements of the stream.
struct RandomProblem {
  Stream stream;
  int64_t length = 0;
  BatchIndex runs{1, 1};
  BatchIndex index_strides;
  std::byte* out = nullptr;
  int64_t step = 0;  // Along a run. Like the next, in bytes.
  BatchIndex run_steps;

  RL_HOST_DEVICE int64_t first_index(BatchIndex run) const {
    return run.outer * index_strides.outer + run.inner * index_strides.inner;
  }
  RL_HOST_DEVICE std::byte* run_address(BatchIndex run) const {
    return out + run.outer * run_steps.outer + run.inner * run_steps.inner;
  }
};

template <class Visit>
void for_each_address(RandomProblem& problem, Visit&& visit) {
  auto& [stream, length, runs, index_strides, out, step, run_steps] = problem;
  for_each_address(stream, visit);
  visit(out);
}

// Of normals. The result has their stored type.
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
