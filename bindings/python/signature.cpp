#include "python/signature.h"

#include <bit>
#include <unordered_map>

namespace ridgeline::python {
namespace {

struct Entry {
  std::vector<int64_t> words;
  // Shared, since the call that uses it lets go of the GIL.
  std::shared_ptr<const CachedCall> call;
};

// Each takes about 3 KB.
constexpr size_t kMostCachedCalls = 1024;

std::unordered_map<uint64_t, Entry>& cached_calls() {
  // It holds Python objects, so it must not be destroyed after the interpreter.
  static auto* by_hash = new std::unordered_map<uint64_t, Entry>;
  return *by_hash;
}

bool is_same(DLDataType type, Dtype dtype) {
  return dtype != Dtype::kInt4Pair &&
         std::bit_cast<uint32_t>(type) == std::bit_cast<uint32_t>(kDlpackDtypes[static_cast<size_t>(dtype)]);
}

}  // namespace

Signature::Signature(const Framework& framework, PyObject* const* slots)
    : framework_(framework), attributes_(read_attributes(slots)) {
  const Operation& operation = operation_at(slots[kOperationSlot]);
  for (size_t i = 0; i < operation.inputs.size(); ++i) add_argument(item(slots[kInputsSlot], i));
  add_argument(slots[kOutSlot]);
  add_settings(operation, slots);
}

void Signature::add_argument(PyObject* given) {
  if (given == Py_None) return add(kAbsent);
  PyObject* argument = unprepared(given);
  const int64_t constant = argument != given ? 1 << 8 : 0;
  PyObject* fields = quantized_fields(argument);
  if (fields == nullptr) {
    add(kPlain | constant);
    add_array(argument);
    return;
  }
  PyObject* third = item(fields, 2);
  add((third == Py_None ? kTwoParts : kThreeParts) | constant);
  const Scheme scheme = read_scheme(fields);
  add(static_cast<int64_t>(scheme.format));
  add(scheme.block_rows);
  add(scheme.block_columns);
  evident_formats_ &= is_same(add_array(item(fields, 0)), scheme.spec().values);
  evident_formats_ &= is_same(add_array(item(fields, 1)), Dtype::kFloat32);
  if (third != Py_None) add_array(third);
}

DLDataType Signature::add_array(PyObject* array) {
  ArrayView view;
  framework_.view(array, view);
  const DLTensor& tensor = view.tensor;
  if (tensor.strides == nullptr || addresses_.size() == kMaxArrays) {
    complete_ = false;
    return tensor.dtype;
  }
  addresses_.push_back(address_of(tensor));
  add(std::bit_cast<int64_t>(tensor.device));
  add(int64_t{view.read_only} << 48 | int64_t{tensor.ndim} << 32 | std::bit_cast<uint32_t>(tensor.dtype));
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    add(tensor.shape[axis]);
    add(tensor.strides[axis]);
  }
  return tensor.dtype;
}

void Signature::add_settings(const Operation& operation, PyObject* const* slots) {
  add(reinterpret_cast<intptr_t>(&operation));
  add(reinterpret_cast<intptr_t>(&framework_));
  // Only one field of a value is set.
  for (const AttributeValue& value : attributes_) {
    add(std::bit_cast<int64_t>(value.real) | value.integer | value.integers.size());
    for (const int64_t number : value.integers) add(number);
  }
  const auto [batch_invariant, allow_tf32, num_sms, num_threads, kernel] = read_options(slots[kOptionsSlot]);
  add((batch_invariant ? 1 : 0) | (allow_tf32 ? 2 : 0));
  add(num_sms);
  add(num_threads);
  complete_ = complete_ && kernel.empty() && word_count_ <= kMostWords;
}

std::shared_ptr<const CachedCall> Signature::recall() const {
  const auto found = cached_calls().find(hash_);
  if (!complete_ || found == cached_calls().end() || !std::ranges::equal(words(), found->second.words))
    return nullptr;
  return found->second.call;
}

void Signature::remember(CachedCall call) const {
  if (!complete_) return;
  if (cached_calls().size() == kMostCachedCalls) cached_calls().clear();
  cached_calls()[hash_] = {{words().begin(), words().end()}, std::make_shared<CachedCall>(std::move(call))};
}

}  // namespace ridgeline::python
