#include "python/pytorch.h"

#include <algorithm>

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "python/call.h"
#include "python/signature.h"

namespace ridgeline::python {
namespace {

// A function or method of no arguments. Several are asked on every call, so a built-in one is called through
// its C pointer, in half the time.
class Predicate {
 public:
  Predicate() = default;
  // For a method, `bound` is that method of any instance.
  explicit Predicate(PyObject* callable, PyObject* bound = nullptr) : callable_(callable) {
    PyObject* builtin = bound != nullptr ? bound : callable;
    if (PyCFunction_Check(builtin) && PyCFunction_GetFlags(builtin) == METH_NOARGS) {
      function_ = PyCFunction_GetFunction(builtin);
      if (bound == nullptr) module_ = PyCFunction_GetSelf(builtin);
    }
  }

  bool known() const { return callable_ != nullptr; }

  bool operator()(PyObject* instance = nullptr) const {
    const Object answer =
        own(function_ != nullptr ? function_(instance != nullptr ? instance : module_, nullptr)
                                 : PyObject_CallFunctionObjArgs(callable_, instance, nullptr));
    return answer.get() != Py_False && PyObject_IsTrue(answer.get()) == 1;
  }

 private:
  PyObject* callable_ = nullptr;
  PyCFunction function_ = nullptr;
  PyObject* module_ = nullptr;
};

// A function of one argument, which is likewise called through its C pointer.
class Function {
 public:
  Function() = default;
  explicit Function(PyObject* callable) : callable_(callable) {
    if (!PyCFunction_Check(callable) || PyCFunction_GetFlags(callable) != METH_O) return;
    function_ = PyCFunction_GetFunction(callable);
    module_ = PyCFunction_GetSelf(callable);
  }

  void operator()(PyObject* argument) const {
    own(function_ != nullptr ? function_(module_, argument)
                             : PyObject_CallFunctionObjArgs(callable_, argument, nullptr));
  }

 private:
  PyObject* callable_ = nullptr;
  PyCFunction function_ = nullptr;
  PyObject* module_ = nullptr;
};

// Set once, under the GIL, and never released.
struct Torch {
  const DLPackExchangeAPI* exchange = nullptr;
  PyObject* tensor_type = nullptr;
  PyObject* parameter_type = nullptr;
  PyObject* dtypes = nullptr;
  PyObject* strided_factories = nullptr;
  std::array<Predicate, 3> interceptors;
  Predicate is_autocast_enabled;
  Predicate is_grad_enabled;
  Predicate is_neg;  // Found on the first tensor that comes by.
  Function increment_version;
  PyObject* forward_ad = nullptr;
  PyObject* new_empty = nullptr;
  PyObject* requires_grad = nullptr;  // A descriptor, and its getter.
  descrgetfunc get_requires_grad = nullptr;
  PyObject* dual_level_name = nullptr;
} torch;

const DLPackExchangeAPI* find_exchange_api(PyObject* tensor_type) {
  const Object capsule = attribute(tensor_type, "__dlpack_c_exchange_api__");
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (header == nullptr) throw PythonError();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (api == nullptr || api->dltensor_from_py_object_no_sync == nullptr) {
    fail(Failure::kUnsupportedDevice, "this PyTorch does not offer version ", DLPACK_MAJOR_VERSION,
         " of DLPack's exchange API");
  }
  return api;
}

class TorchFramework final : public Framework {
 public:
  // Inside an operator, PyTorch's own error says what is wrong with a tensor. A direct call falls back
  // instead.
  constexpr explicit TorchFramework(bool is_direct) noexcept : is_direct_(is_direct) {}

  void view(PyObject* array, ArrayView& view) const override {
    DLTensor& tensor = view.tensor;
    if (torch.exchange->dltensor_from_py_object_no_sync(array, &tensor) != 0) {
      if (!is_direct_) throw PythonError();
      PyErr_Clear();
      throw NotDirect();
    }
    if (is_direct_ && tensor.data == nullptr &&
        std::find(tensor.shape, tensor.shape + tensor.ndim, 0) == tensor.shape + tensor.ndim)
      throw NotDirect();
  }

  Object allocation(const ResultType& type, Device /*device*/) const override {
    return own(PyTuple_Pack(3, make_integers(as_dims(type.shape)).get(),
                            make_integers(strides_of(type)).get(),
                            item(torch.dtypes, static_cast<size_t>(type.dtype))));
  }

  // Through PyTorch's own factories, so that the result is an ordinary tensor from the current stream's pool.
  Object allocate(PyObject* allocation, PyObject* neighbour, Device device,
                  std::byte*& address) const override {
    ArrayView made;
    Object tensor;
    // Inductor's factory takes a third of new_empty's time, but allocates only on the current device.
    if (PyObject* factory = item(torch.strided_factories, static_cast<size_t>(device.kind));
        factory != Py_None) {
      tensor = own(PyObject_Call(factory, allocation, nullptr));
      view(tensor.get(), made);
    }
    if (tensor == nullptr || device_from_dlpack({"out"}, made.tensor.device) != device) {
      tensor = own(PyObject_Call(
          torch.new_empty, own(PyTuple_Pack(3, neighbour, item(allocation, 0), item(allocation, 1))).get(),
          own(Py_BuildValue("{sO}", "dtype", item(allocation, 2))).get()));
      view(tensor.get(), made);
    }
    address = address_of(made.tensor);
    return tensor;
  }

  void* current_stream(Device device) const override {
    void* stream = nullptr;
    if (device.kind == DeviceKind::kCuda &&
        torch.exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0)
      throw PythonError();
    return stream;
  }

  // So that autograd notices if it had saved the old values.
  void mark_written(PyObject* arrays) const override { torch.increment_version(arrays); }

 private:
  bool is_direct_;
};

constinit const TorchFramework kDirect(true);
constinit const TorchFramework kInOperator(false);

bool is_untracked_tensor(PyObject* array) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
  if (type != torch.tensor_type && type != torch.parameter_type) return false;
  return own(torch.get_requires_grad(torch.requires_grad, array, type)).get() != Py_True ||
         !torch.is_grad_enabled();
}

bool is_plain(PyObject* array) {
  if (array == Py_None) return true;
  if (!is_untracked_tensor(array)) return false;
  if (!torch.is_neg.known()) {
    torch.is_neg =
        Predicate(attribute(torch.tensor_type, "is_neg").release(), attribute(array, "is_neg").get());
  }
  return !torch.is_neg(array);
}

bool is_direct(PyObject* argument) {
  PyObject* fields = quantized_fields(argument);
  if (fields == nullptr) return is_plain(argument);
  // PyTorch negates only complex tensors' parts lazily, so never codes.
  PyObject* scales = item(fields, 1);
  return is_untracked_tensor(item(fields, 0)) && scales != Py_None && is_plain(scales) &&
         is_plain(item(fields, 2));
}

bool may_bypass_dispatcher(PyObject* const* slots) {
  if (torch.exchange == nullptr) return false;
  // First, since under a function mode even reading an attribute would be intercepted.
  for (const Predicate& intercepts : torch.interceptors) {
    if (intercepts()) return false;
  }
  bool is_autocast = false;
  for (size_t i = 0; const InputSpec& spec : operation_at(slots[kOperationSlot]).inputs) {
    if (!is_direct(unprepared(item(slots[kInputsSlot], i++)))) return false;
    is_autocast = is_autocast || spec.autocast;
  }
  // Autocast leaves a call with `out` alone.
  if (slots[kOutSlot] == Py_None ? is_autocast && torch.is_autocast_enabled() : !is_direct(slots[kOutSlot]))
    return false;
  return integer_of(own(PyObject_GetAttr(torch.forward_ad, torch.dual_level_name)).get()) < 0;
}

Object try_directly(PyObject* const* slots, bool formats_are_guessed) {
  if (!may_bypass_dispatcher(slots)) return share(Py_NotImplemented);
  try {
    const Signature signature(kDirect, slots);
    if (formats_are_guessed && !signature.has_evident_formats()) return share(Py_NotImplemented);
    return run(kDirect, slots, signature);
  } catch (const NotDirect&) {
    return share(Py_NotImplemented);
  }
}

}  // namespace

PyObject* bind_torch(PyObject* /*module*/, PyObject* arguments) noexcept {
  try {
    Torch found;
    PyObject* interceptors = nullptr;
    PyObject* autocast = nullptr;
    PyObject* grad = nullptr;
    PyObject* increment_version = nullptr;
    if (PyArg_ParseTuple(arguments, "(OO)O!O!O!OOOO", &found.tensor_type, &found.parameter_type,
                         &PyTuple_Type, &found.dtypes, &PyTuple_Type, &found.strided_factories, &PyTuple_Type,
                         &interceptors, &autocast, &grad, &increment_version, &found.forward_ad) == 0) {
      return nullptr;
    }
    found.exchange = find_exchange_api(found.tensor_type);
    for (size_t i = 0; i < found.interceptors.size(); ++i)
      found.interceptors[i] = Predicate(item(interceptors, i));
    found.is_autocast_enabled = Predicate(autocast);
    found.is_grad_enabled = Predicate(grad);
    found.increment_version = Function(increment_version);
    found.new_empty = attribute(found.tensor_type, "new_empty_strided").release();
    found.requires_grad = attribute(found.tensor_type, "requires_grad").release();
    found.get_requires_grad =
        reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(found.requires_grad), Py_tp_descr_get));
    if (found.get_requires_grad == nullptr)
      fail(Failure::kInvalidType, "Tensor.requires_grad is not a property");
    found.dual_level_name = own(PyUnicode_InternFromString("_current_level")).release();
    Py_INCREF(arguments);
    torch = found;
    return Py_NewRef(Py_None);
  } catch (...) {
    return raise_current_exception();
  }
}

Object run_torch(PyObject* const* slots) {
  if (torch.exchange == nullptr) fail(Failure::kUnsupportedDevice, "PyTorch has not been bound");
  return run(kInOperator, slots, Signature(kInOperator, slots));
}

Object try_torch(PyObject* const* slots) { return try_directly(slots, false); }

Object try_torch_guessing(PyObject* const* slots) { return try_directly(slots, true); }

}  // namespace ridgeline::python
