// The tensors behind a call's Arguments, for an entry to fill in.
#pragma once

#include <array>

#include "core/error.h"
#include "dispatch/schema.h"

namespace ridgeline {

class ArgumentStore {
 public:
  // In place of an input's index.
  static constexpr size_t kOut = kMaxInputs;
  static constexpr size_t kSecond = kOut + 1;

  explicit ArgumentStore(const Operation& operation) : operation_(operation) {}
  ArgumentStore(const ArgumentStore&) = delete;
  ArgumentStore& operator=(const ArgumentStore&) = delete;
  ~ArgumentStore() = default;

  const Operation& operation() const { return operation_; }
  const Arguments& arguments() const { return arguments_; }
  auto& attributes() { return arguments_.attributes; }
  std::string_view name(size_t slot) const {
    if (slot == kSecond) return operation_.second_name;
    return slot == kOut ? "out" : operation_.inputs[slot].name;
  }

  // `read(name, tensor)` describes the array.
  template <class Read>
  void add_plain(size_t slot, Read&& read) {
    read(ArrayName{name(slot), {}, slot < kOut ? operation_.inputs[slot].kind : operation_.out_kind},
         add(slot));
  }

  // `read(part, name, tensor)` describes the data, the scales and any global scale, in that order.
  template <class Read>
  void add_quantized(size_t slot, const Scheme& scheme, bool has_global_scale, Read&& read) {
    if (quantized_count_ == kMaxQuantized) refuse_quantized(slot);
    Quantized& parts = quantized_[quantized_count_++];
    parts.scheme = scheme;
    parts.has_global_scale = has_global_scale;
    for (int i = 0; i < (has_global_scale ? 3 : 2); ++i)
      read(i, ArrayName{name(slot), kPartNames[i]}, parts.part(i));
    assemble_quantized(name(slot), parts, add(slot));
  }

  void declare_constant(size_t slot) { tensors_[slot].constant = true; }

 private:
  Tensor& add(size_t slot) {
    const Tensor*& result = slot == kOut ? arguments_.out : arguments_.second;
    (slot < kOut ? arguments_.inputs[slot] : result) = &tensors_[slot];
    return tensors_[slot];
  }
  [[noreturn]] void refuse_quantized(size_t slot) const {
    fail(Failure::kInvalidType, name(slot), " is a Quantized, but fewer of the arguments may be");
  }

  const Operation& operation_;
  Arguments arguments_;
  std::array<Tensor, kSecond + 1> tensors_;
  std::array<Quantized, kMaxQuantized> quantized_;  // GCC would clear every byte of an optional.
  int quantized_count_ = 0;
};

}  // namespace ridgeline
