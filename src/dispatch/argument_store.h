// Owns the tensors behind a call's Arguments, for an entry to fill in.
#pragma once

#include <array>

#include "core/error.h"
#include "dispatch/quantized.h"
#include "dispatch/schema.h"

namespace ridgeline {

// A slot is an input's index, or kFirstResult plus a result's.
class ArgumentStore {
 public:
  static constexpr size_t kFirstResult = kMaxInputs;

  explicit ArgumentStore(const Operation& operation) { arguments_.operation = &operation; }
  ArgumentStore(const ArgumentStore&) = delete;
  ArgumentStore& operator=(const ArgumentStore&) = delete;
  ~ArgumentStore() = default;

  const Operation& operation() const { return *arguments_.operation; }
  const Arguments& arguments() const { return arguments_; }
  Attributes& attributes() { return arguments_.attributes; }

  ArrayName name(size_t slot) const {
    if (slot < kFirstResult) return {operation().inputs[slot].name, {}, operation().inputs[slot].kind};
    const ResultSpec& result = operation().results[slot - kFirstResult];
    return {result.name, {}, result.kind};
  }

  // Returns the tensor, for the caller to describe.
  Tensor& add(size_t slot) {
    (slot < kFirstResult ? arguments_.inputs[slot] : arguments_.results[slot - kFirstResult]) =
        &tensors_[slot];
    return tensors_[slot];
  }

  // `read(part, name, tensor)` describes the data, the scales and any third part, in that order.
  template <class Read>
  void add_quantized(size_t slot, const Scheme& scheme, bool has_third, Read&& read) {
    const std::string_view argument = name(slot).argument;
    if (quantized_count_ == kMaxQuantized)
      fail(Failure::kInvalidType, argument, " is a Quantized, but fewer of the arguments may be");
    Quantized& parts = quantized_[quantized_count_++];
    parts.scheme = scheme;
    parts.has_third = has_third;
    for (int i = 0; i < (has_third ? 3 : 2); ++i)
      read(i, ArrayName{argument, parts.part_name(i)}, parts.part(i));
    assemble_quantized(argument, parts, add(slot));
  }

  void declare_constant(size_t slot) { tensors_[slot].constant = true; }

 private:
  Arguments arguments_;
  std::array<Tensor, kFirstResult + kMaxResults> tensors_;
  // These are not optionals, since GCC would clear every byte of those.
  std::array<Quantized, kMaxQuantized> quantized_;
  int quantized_count_ = 0;
};

}  // namespace ridgeline
