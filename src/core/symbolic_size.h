// The size of an axis in a shape rule. It is a number, or one of a framework's symbolic sizes.
#pragma once

#include <cstdint>
#include <functional>

#include "core/tensor.h"

namespace ridgeline {

class Size;

// A framework's symbolic arithmetic, such as that of PyTorch's SymInt. It keeps the expressions, and a Size
// holds an index among them.
class Symbols {
 public:
  enum class Operator : uint8_t { kAdd, kSubtract, kMultiply, kDivide };
  enum class Comparison : uint8_t { kEqual, kLess };

  virtual Size apply(Operator op, Size left, Size right) = 0;
  // The framework may guard on the answer. It is false where that depends on an array's values.
  virtual bool holds(Comparison comparison, Size left, Size right) = 0;

 protected:
  ~Symbols() = default;
};

class Size {
 public:
  Size() = default;
  Size(int64_t number) : value_(number), symbols_(nullptr) {}
  Size(Symbols& symbols, int64_t index) : value_(index), symbols_(&symbols) {}

  bool is_symbolic() const { return symbols_ != nullptr; }
  // The number, or else the index of the expression.
  int64_t value() const { return value_; }

  friend Size operator+(Size a, Size b) { return combine(Symbols::Operator::kAdd, a, b, std::plus()); }
  friend Size operator-(Size a, Size b) { return combine(Symbols::Operator::kSubtract, a, b, std::minus()); }
  friend Size operator*(Size a, Size b) {
    return combine(Symbols::Operator::kMultiply, a, b, std::multiplies());
  }
  // Rounds down. `a` must not be negative.
  friend Size operator/(Size a, Size b) { return combine(Symbols::Operator::kDivide, a, b, std::divides()); }

  friend bool operator==(Size a, Size b) {
    Symbols* symbols = symbols_of(a, b);
    return symbols == nullptr ? a.value_ == b.value_ : symbols->holds(Symbols::Comparison::kEqual, a, b);
  }
  friend bool operator<(Size a, Size b) {
    Symbols* symbols = symbols_of(a, b);
    return symbols == nullptr ? a.value_ < b.value_ : symbols->holds(Symbols::Comparison::kLess, a, b);
  }

 private:
  static Symbols* symbols_of(Size a, Size b) { return a.is_symbolic() ? a.symbols_ : b.symbols_; }

  template <class OnNumbers>
  static Size combine(Symbols::Operator op, Size a, Size b, OnNumbers on_numbers) {
    Symbols* symbols = symbols_of(a, b);
    return symbols == nullptr ? Size(on_numbers(a.value_, b.value_)) : symbols->apply(op, a, b);
  }

  int64_t value_;
  Symbols* symbols_;
};

// How many blocks it takes to cover a size.
inline Size block_count(Size size, int64_t block) { return (size + (block - 1)) / block; }

using Sizes = SmallVector<Size, kMaxRank + 2>;

struct SymbolicLayout {
  Sizes shape;
  Sizes strides;
};

inline Sizes as_sizes(const Dims& dims) {
  Sizes sizes;
  for (const int64_t size : dims) sizes.push_back(size);
  return sizes;
}

// None of them may be symbolic.
inline Dims as_dims(const Sizes& sizes) {
  Dims dims;
  for (const Size size : sizes) dims.push_back(size.value());
  return dims;
}

}  // namespace ridgeline
