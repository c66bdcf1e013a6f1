// All that a call's checks and plan depend on but its arrays' addresses, and the recent calls by that key.
// The GIL guards them.
#pragma once

#include <memory>

#include "dispatch/dlpack.h"
#include "dispatch/replay.h"
#include "python/call.h"

namespace ridgeline::python {

struct KnownCall {
  ResultSpec result;
  Replay replay;
};

class Signature {
 public:
  // `view_of(object)` gives an array's DLTensor.
  template <class ViewOf>
  Signature(PyObject* const* slots, ViewOf&& view_of) : attributes_(read_attributes(slots)) {
    const Operation& operation = operation_at(slots[kOperationSlot]);
    for (size_t i = 0; i < operation.inputs.size(); ++i) add_argument(item(slots[kInputsSlot], i), view_of);
    add_argument(slots[kOutSlot], view_of);
    add_settings(operation, slots);
  }

  const Attributes& attributes() const { return attributes_; }
  const Addresses& addresses() const { return addresses_; }
  // Every quantised array has data of its format's own type, and fp32 scales.
  bool has_evident_formats() const { return evident_formats_; }

  // Null if there has been no such call of late.
  std::shared_ptr<const KnownCall> recall() const;
  void remember(const ResultSpec& result, const Program& program, void* workspace) const;

 private:
  enum Kind : uint8_t { kAbsent, kPlain, kTwoParts, kThreeParts };

  template <class ViewOf>
  void add_argument(PyObject* given, ViewOf&& view_of) {
    if (given == Py_None) return add(kAbsent);
    PyObject* argument = unprepared(given);
    const int64_t constant = argument != given ? 1 << 8 : 0;
    PyObject* fields = quantized_fields(argument);
    if (fields == nullptr) {
      add(kPlain | constant);
      return add_array(view_of(argument));
    }
    PyObject* global_scale = item(fields, 2);
    add((global_scale == Py_None ? kTwoParts : kThreeParts) | constant);
    add_quantized(read_scheme(fields), view_of(item(fields, 0)), view_of(item(fields, 1)));
    if (global_scale != Py_None) add_array(view_of(global_scale));
  }

  void add(int64_t word) {
    words_[word_count_++ % kMostWords] = word;
    hash_ = (hash_ + static_cast<uint64_t>(word)) * 0x9e3779b97f4a7c15U;
  }
  void add_array(const DLTensor& view);
  void add_quantized(const Scheme& scheme, const DLTensor& data, const DLTensor& scales);
  void add_settings(const Operation& operation, PyObject* const* slots);
  std::span<const int64_t> words() const { return {words_.data(), word_count_}; }

  static constexpr size_t kMostWords = 128;

  Attributes attributes_;
  std::array<int64_t, kMostWords> words_;
  size_t word_count_ = 0;
  uint64_t hash_ = 0;
  bool complete_ = true;  // Otherwise the words do not tell this call from every other.
  bool evident_formats_ = true;
  Addresses addresses_;
};

}  // namespace ridgeline::python
