#include "python/exported.h"

#include <algorithm>

#include "core/error.h"
#include "ops/dlpack.h"
#include "python/call.h"

namespace ridgeline::python {
namespace {

// The capsule is not consumed, so its own destructor releases the array.
void read_capsule(std::string_view name, PyObject* pair, Tensor& tensor) {
  PyObject* capsule = item(pair, 0);
  DLTensor view;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* managed =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      fail(Failure::kInvalidType, name, " uses DLPack ", managed->version.major, ", but must use DLPack ",
           DLPACK_MAJOR_VERSION);
    }
    view = managed->dl_tensor;
    tensor.read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  } else if (const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))) {
    view = managed->dl_tensor;
  } else {
    throw PythonError();
  }
  if (item(pair, 1) == Py_True) view.dtype.code = kDLBfloat;
  read_dlpack(name, view, tensor);
}

void read_description(std::string_view name, PyObject* description, Tensor& tensor) {
  PyObject* shape = item(description, 0);
  const Py_ssize_t rank = PyTuple_Size(shape);
  if (rank < 0) throw PythonError();
  if (rank > kMaxRank)
    fail(Failure::kInvalidValue, name, " has ", rank, " axes, but may have 0 to ", kMaxRank);
  for (Py_ssize_t axis = 0; axis < rank; ++axis) tensor.shape.push_back(integer_of(item(shape, axis)));
  tensor.strides = contiguous_strides(tensor.shape);

  const std::string_view dtype = text_of(item(description, 1));
  const auto* known = std::ranges::find(kDtypeNames, dtype);
  if (known == kDtypeNames.end()) refuse_dtype(name, dtype);
  tensor.dtype = static_cast<Dtype>(known - kDtypeNames.begin());
  tensor.device = device_from_dlpack(name, {static_cast<DLDeviceType>(integer_of(item(description, 2))),
                                            static_cast<int32_t>(integer_of(item(description, 3)))});
  // Planning looks only at an address's alignment, and at whether it is null.
  alignas(kWorkspaceAlignment) static std::byte placeholder;
  tensor.data = &placeholder;
}

void read_either(std::string_view name, PyObject* array, Tensor& tensor) {
  (PyCapsule_CheckExact(item(array, 0)) ? read_capsule : read_description)(name, array, tensor);
}

Program checked_program(const Call& call, PyObject* options) {
  if (call.arguments().out == nullptr) fail(Failure::kInvalidType, "out is missing, but must be an array");
  check_shapes(call.operation(), call.arguments());
  return make_program(call.operation(), call.arguments(), read_options(options));
}

}  // namespace

Object check_exported(PyObject* const* slots) {
  const Call call(slots, read_either);
  const ResultSpec result = check_shapes(call.operation(), call.arguments());
  return own(PyTuple_Pack(2, make_shape(result.shape).get(), make_string(name_of(result.dtype)).get()));
}

Object list_kernels(PyObject* const* slots) {
  const Call call(slots, read_either);
  return tuple_of(checked_program(call, slots[kOptionsSlot]).kernels(), [](const KernelEstimate& kernel) {
    return own(Py_BuildValue("(sd)", kernel.name.c_str(), kernel.microseconds));
  });
}

Object run_exported(PyObject* const* slots) {
  const Call call(slots, read_capsule);
  const Program program = checked_program(call, slots[kOptionsSlot]);
  check_memory(call.operation(), call.arguments());

  void* stream = PyLong_AsVoidPtr(slots[kCallSlots]);
  Object workspace;
  void* address = nullptr;
  if (program.workspace_bytes() > 0) {
    workspace = own(PyObject_CallFunction(slots[kCallSlots + 1], "n",
                                          static_cast<Py_ssize_t>(program.workspace_bytes())));
    address = PyLong_AsVoidPtr(item(workspace.get(), 1));
  }
  if (PyErr_Occurred() != nullptr) throw PythonError();
  {
    const WithoutGil unlocked;
    program.launch(stream, address);
  }
  return share(Py_None);
}

}  // namespace ridgeline::python
