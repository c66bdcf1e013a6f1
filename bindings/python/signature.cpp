#include "python/signature.h"

#include <bit>
#include <unordered_map>

namespace ridgeline::python {
namespace {

struct Entry {
  std::vector<int64_t> words;
  // Shared, since the call that uses it lets go of the GIL.
  std::shared_ptr<const KnownCall> call;
};

// Each takes about 3 KB.
constexpr size_t kMostKnownCalls = 1024;

std::unordered_map<uint64_t, Entry>& known_calls() {
  static std::unordered_map<uint64_t, Entry> by_hash;
  return by_hash;
}

bool is_of(const DLTensor& view, Dtype dtype) {
  return std::bit_cast<uint32_t>(view.dtype) ==
         std::bit_cast<uint32_t>(kDlpackDtypes[static_cast<size_t>(dtype)]);
}

}  // namespace

void Signature::add_array(const DLTensor& view) {
  if (view.strides == nullptr || addresses_.size() == kMaxArrays) {
    complete_ = false;
    return;
  }
  addresses_.push_back(address_of(view));
  add(std::bit_cast<int64_t>(view.device));
  add(int64_t{view.ndim} << 32 | std::bit_cast<uint32_t>(view.dtype));
  for (int axis = 0; axis < view.ndim; ++axis) {
    add(view.shape[axis]);
    add(view.strides[axis]);
  }
}

void Signature::add_quantized(const Scheme& scheme, const DLTensor& data, const DLTensor& scales) {
  const auto& [format, block_rows, block_columns] = scheme;
  add(static_cast<int64_t>(format));
  add(block_rows);
  add(block_columns);
  add_array(data);
  add_array(scales);
  evident_formats_ = evident_formats_ && is_of(data, scheme.spec().values) && is_of(scales, Dtype::kFloat32);
}

void Signature::add_settings(const Operation& operation, PyObject* const* slots) {
  add(reinterpret_cast<intptr_t>(&operation));
  for (size_t i = 0; i < operation.attributes.size(); ++i) {
    add(operation.attributes[i].is_choice() ? attributes_[i].choice
                                            : std::bit_cast<int64_t>(attributes_[i].number));
  }
  const auto [batch_invariant, allow_tf32, num_sms, num_threads, kernel] = read_options(slots[kOptionsSlot]);
  add((batch_invariant ? 1 : 0) | (allow_tf32 ? 2 : 0));
  add(num_sms);
  add(num_threads);
  complete_ = complete_ && kernel.empty() && word_count_ <= kMostWords;
}

std::shared_ptr<const KnownCall> Signature::recall() const {
  const auto found = known_calls().find(hash_);
  if (!complete_ || found == known_calls().end() || !std::ranges::equal(words(), found->second.words))
    return nullptr;
  return found->second.call;
}

void Signature::remember(const ResultSpec& result, const Program& program, void* workspace) const {
  if (!complete_) return;
  if (known_calls().size() == kMostKnownCalls) known_calls().clear();
  known_calls()[hash_] = {{words().begin(), words().end()},
                          std::make_shared<KnownCall>(KnownCall{result, Replay(program, workspace)})};
}

}  // namespace ridgeline::python
