#include "python/pytorch.h"

#include <algorithm>

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "python/call.h"
#include "python/gil.h"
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

// The same for a function of one argument.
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

// Not a dense tensor with memory of its own: meta, sparse, a lazy zero, or wrapped by one of torch.func's
// transforms.
struct NoPlainMemory : std::exception {};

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

DLTensor view_of(PyObject* tensor) {
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0) throw PythonError();
  return view;
}

DLTensor view_of_plain(PyObject* tensor) {
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0) {
    PyErr_Clear();
    throw NoPlainMemory();
  }
  if (view.data == nullptr && std::find(view.shape, view.shape + view.ndim, 0) == view.shape + view.ndim)
    throw NoPlainMemory();
  return view;
}

// Through PyTorch's own factories, so that the result is an ordinary tensor from the current stream's pool.
Object allocate(PyObject* neighbour, Device device, const Dims& shape, Dtype type, DLTensor& view,
                const Dims& strides = {}) {
  const auto dtype = static_cast<size_t>(type);
  const Object sizes = make_shape(shape);
  const Object steps = make_shape(strides.empty() ? contiguous_strides(shape) : strides);
  // Inductor's takes a third of new_empty's time, but allocates only on the current device.
  if (PyObject* factory = item(torch.strided_factories, static_cast<size_t>(device.kind));
      factory != Py_None) {
    Object tensor = own(
        PyObject_CallFunctionObjArgs(factory, sizes.get(), steps.get(), item(torch.dtypes, dtype), nullptr));
    view = view_of(tensor.get());
    if (device_from_dlpack({"out"}, view.device) == device) return tensor;
  }
  Object tensor =
      own(PyObject_Call(torch.new_empty, own(PyTuple_Pack(3, neighbour, sizes.get(), steps.get())).get(),
                        own(Py_BuildValue("{sO}", "dtype", item(torch.dtypes, dtype))).get()));
  view = view_of(tensor.get());
  return tensor;
}

PyObject* first_array(PyObject* object) {
  object = first_result(object);
  PyObject* fields = quantized_fields(object);
  return fields != nullptr ? item(fields, 0) : object;
}

// Those that the caller did not give. Calls `note(view)` for each new array.
template <class Note>
Object allocate_results(PyObject* const* slots, const ResultSpec& spec, Note&& note) {
  if (slots[kOutSlot] != Py_None && !spec.second) return share(slots[kOutSlot]);
  PyObject* neighbour = first_array(unprepared(item(slots[kInputsSlot], 0)));
  const auto allocate_part = [&](const Dims& shape, Dtype dtype, const Dims& strides = {}) {
    DLTensor view;
    Object part = allocate(neighbour, spec.device, shape, dtype, view, strides);
    note(view);
    return part;
  };
  Object first;
  if (slots[kOutSlot] != Py_None) {
    first = share(slots[kOutSlot]);
  } else if (spec.quantized) {
    const Object parts = tuple_of(part_specs("out", spec.shape, *spec.quantized), [&](const PartSpec& part) {
      return allocate_part(part.shape, part.dtype);
    });
    first = make_quantized(parts.get(), spec.quantized->scheme);
  } else {
    first = allocate_part(spec.shape, spec.dtype, spec.strides);
  }
  if (!spec.second) return first;
  return make_results(first.get(), allocate_part(spec.second->shape, spec.second->dtype).get());
}

// So that autograd notices if it had saved the old values.
void mark_written(PyObject* out) {
  PyObject* fields = quantized_fields(out);
  const Object arrays =
      own(fields != nullptr ? PyTuple_GetSlice(fields, 0, item(fields, 2) == Py_None ? 2 : 3)
                            : PyTuple_Pack(1, out));
  torch.increment_version(arrays.get());
}

// What a launch needs from PyTorch. The workspace is freed as soon as the launch is queued, which is safe:
// PyTorch's allocator reuses a block only on the stream that it came from.
struct Resources {
  Resources(PyObject* const* slots, PyObject* result, Device device, size_t workspace_bytes) {
    if (workspace_bytes > 0) {
      DLTensor view;
      owner =
          allocate(first_array(result), device, {static_cast<int64_t>(workspace_bytes)}, Dtype::kUint8, view);
      workspace = view.data;
    }
    if (device.kind == DeviceKind::kCuda &&
        torch.exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
      throw PythonError();
    }
    if (slots[kOutSlot] != Py_None) mark_written(slots[kOutSlot]);
  }

  Object owner;
  void* workspace = nullptr;
  void* stream = nullptr;
};

// Null, with nothing written, if the arrays do not lie as they did.
Object run_again(const KnownCall& known, PyObject* const* slots, Addresses addresses) {
  Object result = allocate_results(slots, known.result,
                                   [&](const DLTensor& view) { addresses.push_back(address_of(view)); });
  if (!known.replay.suits(addresses)) return nullptr;
  const Resources resources(slots, result.get(), known.result.device, known.replay.workspace_bytes());
  WithoutGil unlocked;
  known.replay.launch(addresses, resources.stream, resources.workspace);
  return result;
}

using ViewOf = DLTensor (*)(PyObject*);

[[gnu::noinline]] Object run_anew(PyObject* const* slots, ViewOf view, const Signature& signature) {
  const auto read = [&](const ArrayName& name, PyObject* object, Tensor& tensor) {
    read_dlpack(name, view(object), tensor);
  };
  Call call(slots, signature.attributes(), read);
  const ResultSpec spec = check_shapes(call.operation(), call.arguments());
  Object result = allocate_results(slots, spec, [](const DLTensor&) {});
  if (slots[kOutSlot] == Py_None) call.add(Call::kOut, first_result(result.get()), read);
  if (spec.second) call.add(Call::kSecond, list_item(result.get(), 1), read);
  check_memory(call.operation(), call.arguments());
  const Program program(call.operation(), call.arguments(), read_options(slots[kOptionsSlot]));
  const Resources resources(slots, result.get(), spec.device, program.workspace_bytes());
  signature.remember(spec, program, resources.workspace);
  WithoutGil unlocked;
  program.launch(resources.stream, resources.workspace);
  return result;
}

Object run(PyObject* const* slots, ViewOf view, const Signature& signature) {
  if (const auto known = signature.recall()) {
    if (Object result = run_again(*known, slots, signature.addresses())) return result;
  }
  return run_anew(slots, view, signature);
}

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
  // PyTorch cannot negate FP8 or FP4, lazily or otherwise.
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
  for (Py_ssize_t i = 0, count = PyTuple_Size(slots[kInputsSlot]); i < count; ++i) {
    if (!is_direct(unprepared(item(slots[kInputsSlot], i)))) return false;
  }
  // Autocast leaves a call with `out` alone.
  if (slots[kOutSlot] == Py_None ? torch.is_autocast_enabled() : !is_direct(slots[kOutSlot])) return false;
  return integer_of(own(PyObject_GetAttr(torch.forward_ad, torch.dual_level_name)).get()) < 0;
}

Object try_directly(PyObject* const* slots, bool formats_are_guessed) {
  if (!may_bypass_dispatcher(slots)) return share(Py_NotImplemented);
  try {
    const Signature signature(slots, view_of_plain);
    if (formats_are_guessed && !signature.has_evident_formats()) return share(Py_NotImplemented);
    return run(slots, view_of_plain, signature);
  } catch (const NoPlainMemory&) {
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
    return raise_current_exception(nullptr);
  }
}

Object run_torch(PyObject* const* slots) {
  if (torch.exchange == nullptr) fail(Failure::kUnsupportedDevice, "PyTorch has not been bound");
  return run(slots, view_of, Signature(slots, view_of));
}

Object try_torch(PyObject* const* slots) { return try_directly(slots, false); }

Object try_torch_guessing(PyObject* const* slots) { return try_directly(slots, true); }

}  // namespace ridgeline::python
