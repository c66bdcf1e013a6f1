#include "python/deferred.h"

#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "python/call.h"
#include "python/described.h"
#include "ridgeline/deferred.h"

namespace ridgeline::python {
namespace {

class DeferredCall : public rl_deferred_call {
 public:
  explicit DeferredCall(PyObject* const* slots)
      : rl_deferred_call{report_workspace, launch_on, copy_of, release_copy},
        operation_(&operation_at(slots[kOperationSlot])),
        attributes_(read_attributes(slots)),
        options_(read_options(slots[kOptionsSlot])) {
    options_.kernel = {};  // Only tests name one, and the name is a view of a Python string.
    const Call call(slots, attributes_, [&](const ArrayName& name, PyObject* description, Tensor& tensor) {
      read_description(name, description, tensor);
      if (name.argument != operation_->results[0].name) tensors_.push_back(tensor);
    });
    const ResultTypes results = check_shapes(call.arguments());
    for (size_t i = 0; i < operation_->inputs.size(); ++i) {
      const Tensor* input = call.arguments().inputs[i];
      if (input == nullptr) continue;
      const Quantized* parts = input->parts;
      slots_.push_back(parts == nullptr ? Slot{i} : Slot{i, parts->scheme, parts->has_third});
    }
    size_t slot = Call::kFirstResult;
    for (const ResultType& result : results) add_result(slot++, result, call.arguments().device());
  }

  // With no arrays, they are taken to be dense and aligned.
  template <class Use>
  void plan(const rl_deferred_array* arrays, Use&& use) const {
    Call call(*operation_, attributes_);
    size_t next = 0;
    const auto bind = [&](Tensor& tensor) {
      tensor = tensors_[next];
      if (arrays != nullptr) {
        tensor.data = static_cast<std::byte*>(arrays[next].data);
        for (int axis = 0; axis < tensor.rank(); ++axis) tensor.strides[axis] = arrays[next].strides[axis];
      }
      ++next;
    };
    for (const Slot& slot : slots_) {
      if (!slot.scheme) {
        bind(call.add(slot.index));
        continue;
      }
      call.add_quantized(slot.index, *slot.scheme, slot.has_third,
                         [&](int /*part*/, const ArrayName& /*name*/, Tensor& tensor) { bind(tensor); });
    }
    require_results(call.arguments(), check_shapes(call.arguments()));
    use(Program(call.arguments(), options_));
  }

 private:
  struct Slot {
    size_t index;
    std::optional<Scheme> scheme = {};
    bool has_third = false;
  };

  void add_result(size_t slot, const ResultType& result, Device device) {
    const auto& quantized = result.quantized;
    slots_.push_back(quantized ? Slot{slot, quantized->scheme, quantized->has_global_scale} : Slot{slot});
    for (const ResultType& part : parts_of(result)) {
      const Dims shape = as_dims(part.shape);
      tensors_.push_back({.data = placeholder_address(),
                          .dtype = part.dtype,
                          .device = device,
                          .shape = shape,
                          .strides = contiguous_strides(shape)});
    }
  }

  static const DeferredCall& self(const rl_deferred_call* call) {
    return *static_cast<const DeferredCall*>(call);
  }

  template <class Use>
  const char* failure_of(const rl_deferred_array* arrays, Use&& use) const noexcept {
    thread_local std::string message;
    try {
      plan(arrays, use);
      return nullptr;
    } catch (const std::exception& error) {
      message = concatenate(operation_->name, ": ", error.what());
      return message.c_str();
    }
  }

  static const char* report_workspace(const rl_deferred_call* call, const rl_deferred_array* arrays,
                                      size_t* size) noexcept {
    return self(call).failure_of(arrays, [&](const Program& program) { *size = program.workspace_bytes(); });
  }

  static const char* launch_on(const rl_deferred_call* call, const rl_deferred_array* arrays, void* stream,
                               void* workspace) noexcept {
    return self(call).failure_of(arrays, [&](const Program& program) { program.launch(stream, workspace); });
  }

  static rl_deferred_call* copy_of(const rl_deferred_call* call) { return new DeferredCall(self(call)); }
  static void release_copy(rl_deferred_call* call) noexcept { delete &self(call); }

  const Operation* operation_;
  Attributes attributes_;
  Options options_;
  std::vector<Slot> slots_;
  std::vector<Tensor> tensors_;  // One for each array that has memory, in the order of the slots.
};

void release_capsule(PyObject* capsule) {
  auto* call = static_cast<rl_deferred_call*>(PyCapsule_GetPointer(capsule, RL_DEFERRED_CAPSULE));
  call->release(call);
}

}  // namespace

Object defer(PyObject* const* slots) {
  auto call = std::make_unique<DeferredCall>(slots);
  Object capsule =
      own(PyCapsule_New(static_cast<rl_deferred_call*>(call.get()), RL_DEFERRED_CAPSULE, release_capsule));
  std::ignore = call.release();
  return capsule;
}

Object dense_workspace(PyObject* const* slots) {
  size_t bytes = 0;
  DeferredCall(slots).plan(nullptr, [&](const Program& program) { bytes = program.workspace_bytes(); });
  return own(PyLong_FromSize_t(bytes));
}

}  // namespace ridgeline::python
