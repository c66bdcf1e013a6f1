#include "python/pytorch.h"

#include "core/error.h"
#include "ops/dlpack.h"
#include "python/call.h"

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
  PyObject* increment_version = nullptr;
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

void read_tensor(const ArrayName& name, PyObject* object, Tensor& tensor) {
  read_dlpack(name, view_of(object), tensor);
}

void read_plain_tensor(const ArrayName& name, PyObject* object, Tensor& tensor) {
  try {
    read_tensor(name, object, tensor);
  } catch (const PythonError&) {
    PyErr_Clear();
    throw NoPlainMemory();
  }
  if (tensor.data == nullptr && !tensor.empty()) throw NoPlainMemory();
}

// Through PyTorch's own factories, so that the result is an ordinary tensor from the current stream's pool.
Object allocate(PyObject* neighbour, Device device, const Dims& shape, Dtype type, DLTensor& view) {
  const auto dtype = static_cast<size_t>(type);
  const Object sizes = make_shape(shape);
  // Inductor's takes a third of new_empty's time, but allocates only on the current device.
  if (PyObject* factory = item(torch.strided_factories, static_cast<size_t>(device.kind));
      factory != Py_None) {
    Object tensor =
        own(PyObject_CallFunctionObjArgs(factory, sizes.get(), make_shape(contiguous_strides(shape)).get(),
                                         item(torch.dtypes, dtype), nullptr));
    view = view_of(tensor.get());
    if (device_from_dlpack({"out"}, view.device) == device) return tensor;
  }
  Object tensor = own(PyObject_Call(torch.new_empty, own(PyTuple_Pack(2, neighbour, sizes.get())).get(),
                                    own(Py_BuildValue("{sO}", "dtype", item(torch.dtypes, dtype))).get()));
  view = view_of(tensor.get());
  return tensor;
}

PyObject* first_array(PyObject* object) {
  PyObject* fields = quantized_fields(object);
  return fields != nullptr ? item(fields, 0) : object;
}

Object allocate_result(Call& call, PyObject* neighbour, const ResultSpec& spec) {
  DLTensor view;
  if (!spec.quantized) {
    Object result = allocate(neighbour, spec.device, spec.shape, spec.dtype, view);
    call.add_plain(Call::kOut,
                   [&](const ArrayName& name, Tensor& tensor) { read_dlpack(name, view, tensor); });
    return result;
  }
  const Object parts = tuple_of(part_specs("out", spec.shape, *spec.quantized), [&](const PartSpec& part) {
    return allocate(neighbour, spec.device, part.shape, part.dtype, view);
  });
  Object result = make_quantized(parts.get(), spec.quantized->scheme);
  call.add(Call::kOut, result.get(), read_tensor);
  return result;
}

// So that autograd notices if it had saved the old values.
void mark_written(PyObject* out) {
  PyObject* fields = quantized_fields(out);
  const Object arrays =
      own(fields != nullptr ? PyTuple_GetSlice(fields, 0, item(fields, 2) == Py_None ? 2 : 3)
                            : PyTuple_Pack(1, out));
  own(PyObject_CallFunctionObjArgs(torch.increment_version, arrays.get(), nullptr));
}

Object run(Call& call, PyObject* const* slots) {
  const ResultSpec spec = check_shapes(call.operation(), call.arguments());
  const bool given_out = slots[kOutSlot] != Py_None;
  Object result = given_out
                      ? share(slots[kOutSlot])
                      : allocate_result(call, first_array(unprepared(item(slots[kInputsSlot], 0))), spec);
  check_memory(call.operation(), call.arguments());
  const Program program(call.operation(), call.arguments(), read_options(slots[kOptionsSlot]));

  DLTensor view{};
  // Freed on return, which is safe: PyTorch's allocator reuses a block only on the stream that it came from.
  Object workspace;
  if (const auto bytes = static_cast<int64_t>(program.workspace_bytes()); bytes > 0) {
    workspace = allocate(first_array(result.get()), spec.device, {bytes}, Dtype::kUint8, view);
  }
  void* address = workspace ? view.data : nullptr;
  void* stream = nullptr;
  if (spec.device.kind == DeviceKind::kCuda &&
      torch.exchange->current_work_stream(kDLCUDA, spec.device.index, &stream) != 0) {
    throw PythonError();
  }
  if (given_out) mark_written(result.get());

  const WithoutGil unlocked;
  program.launch(stream, address);
  return result;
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

}  // namespace

PyObject* bind_torch(PyObject* /*module*/, PyObject* arguments) noexcept {
  try {
    Torch found;
    PyObject* interceptors = nullptr;
    PyObject* autocast = nullptr;
    PyObject* grad = nullptr;
    if (PyArg_ParseTuple(arguments, "(OO)O!O!O!OOOO", &found.tensor_type, &found.parameter_type,
                         &PyTuple_Type, &found.dtypes, &PyTuple_Type, &found.strided_factories, &PyTuple_Type,
                         &interceptors, &autocast, &grad, &found.increment_version, &found.forward_ad) == 0) {
      return nullptr;
    }
    found.exchange = find_exchange_api(found.tensor_type);
    for (size_t i = 0; i < found.interceptors.size(); ++i)
      found.interceptors[i] = Predicate(item(interceptors, i));
    found.is_autocast_enabled = Predicate(autocast);
    found.is_grad_enabled = Predicate(grad);
    found.new_empty = attribute(found.tensor_type, "new_empty").release();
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
  Call call(slots, read_tensor);
  return run(call, slots);
}

Object try_torch(PyObject* const* slots) {
  if (!may_bypass_dispatcher(slots)) return share(Py_NotImplemented);
  try {
    Call call(slots, read_plain_tensor);
    return run(call, slots);
  } catch (const NoPlainMemory&) {
    return share(Py_NotImplemented);
  }
}

}  // namespace ridgeline::python
