// The arrays and attributes of one call, in the order of its operation's schema.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/tensor.h"

namespace ridgeline {

struct Operation;

// These only size arrays on the stack, so raise them when an operation needs more.
inline constexpr int kMaxInputs = 12;
inline constexpr int kMaxResults = 4;
inline constexpr int kMaxQuantized = 3;  // Among one call's inputs and results.
inline constexpr int kMaxAttributes = 13;
inline constexpr int kMaxListLength = 6;

using Integers = SmallVector<int64_t, kMaxListLength>;

// Only the field of the attribute's type is set. A flag or a choice is an integer.
struct AttributeValue {
  double real = 0;
  int64_t integer = 0;
  Integers integers;
};

using Attributes = SmallVector<AttributeValue, kMaxAttributes>;

// An absent input is null, and so is a result until it has been allocated.
struct Arguments {
  const Operation* operation = nullptr;
  std::array<const Tensor*, kMaxInputs> inputs{};
  std::array<const Tensor*, kMaxResults> results{};
  Attributes attributes;

  const Tensor* out() const { return results[0]; }
  std::string_view input_name(int index) const;
  // Returns the device of the first array.
  Device device() const;

  double real(int index) const { return attributes[index].real; }
  int64_t integer(int index) const { return attributes[index].integer; }
  bool flag(int index) const { return integer(index) != 0; }
  const Integers& integers(int index) const { return attributes[index].integers; }
  template <class Choice = int>
  Choice choice(int index) const {
    return static_cast<Choice>(integer(index));
  }
  // Throws unless the list has two numbers.
  std::array<int64_t, 2> pair(int index) const;
};

// Throws unless `value` is at least `least` and under 2^31.
int64_t checked_count(std::string_view name, int64_t value, int64_t least);

// "auto" means out's dtype if there is an out, and otherwise the operation's default. The other choices
// follow the order of Dtype.
inline constexpr std::array<std::string_view, 4> kOutDtypeChoices = {"auto", kDtypeNames[0], kDtypeNames[1],
                                                                     kDtypeNames[2]};

Dtype result_dtype(const Arguments& arguments, int out_dtype_choice, Dtype usual);

}  // namespace ridgeline
