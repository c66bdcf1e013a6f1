// How an operation takes a key of random numbers: as an array on its device, or as two words.
#pragma once

#include "core/error.h"
#include "dispatch/arguments.h"
#include "problem/random/problem.h"

namespace ridgeline {

// In the order of Generator.
inline constexpr std::array<std::string_view, 3> kGenerators = {"threefry", "threefry_legacy", "philox"};

inline void check_single_key(const Tensor* key) {
  if (key != nullptr && key->shape != Dims{2})
    fail(Failure::kInvalidValue, "key has shape ", key->shape, ", but must be one key, of shape [2]");
}

inline WordPair key_words_of(const Arguments& arguments, int attribute) {
  const auto [first, second] = arguments.pair(attribute);
  return {static_cast<uint32_t>(first), static_cast<uint32_t>(second)};
}

// A key or a counter, which may be null.
inline Indices words_of(const Tensor* array) {
  if (array == nullptr) return {};
  return {.data = array->data,
          .column_step = array->stride_from_end(0) * size_of(array->dtype),
          .wide = array->dtype == Dtype::kInt64};
}

}  // namespace ridgeline
