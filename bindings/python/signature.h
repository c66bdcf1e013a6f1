// The plan cache. A call's signature is everything that its checks and plans depend on, other than its
// arrays' addresses. The GIL guards the cache.
#pragma once

#include <memory>

#include "dispatch/cached_program.h"
#include "python/framework.h"

namespace ridgeline::python {

// A result that the call allocates.
struct NewResult {
  Object allocations;  // A tuple with the framework's `allocation` for each part.
  std::optional<Scheme> scheme;
};

struct CachedCall {
  Device device;
  std::vector<NewResult> results;
  Object workspace;  // Its `allocation`, or null if it needs none.
  CachedProgram program;
};

class Signature {
 public:
  // May throw NotDirect.
  Signature(const Framework& framework, PyObject* const* slots);

  const Attributes& attributes() const { return attributes_; }
  const Addresses& addresses() const { return addresses_; }
  // Every quantised array has data of its format's own type, and fp32 scales.
  bool has_evident_formats() const { return evident_formats_; }

  // Null unless a recent call had this signature.
  std::shared_ptr<const CachedCall> recall() const;
  void remember(CachedCall call) const;

 private:
  enum Kind : uint8_t { kAbsent, kPlain, kTwoParts, kThreeParts };

  void add_argument(PyObject* given);
  void add(int64_t word) {
    words_[word_count_++ % kMostWords] = word;
    hash_ = (hash_ + static_cast<uint64_t>(word)) * 0x9e3779b97f4a7c15U;
  }
  // Returns the array's dtype.
  DLDataType add_array(PyObject* array);
  void add_settings(const Operation& operation, PyObject* const* slots);
  std::span<const int64_t> words() const { return {words_.data(), word_count_}; }

  static constexpr size_t kMostWords = 128;

  const Framework& framework_;
  Attributes attributes_;
  std::array<int64_t, kMostWords> words_;
  size_t word_count_ = 0;
  uint64_t hash_ = 0;
  bool complete_ = true;  // Otherwise the words do not tell this call from every other.
  bool evident_formats_ = true;
  Addresses addresses_;
};

}  // namespace ridgeline::python
