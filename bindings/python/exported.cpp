#include "python/exported.h"

#include <algorithm>

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "python/call.h"
#include "python/gil.h"

namespace ridgeline::python {
namespace {

Dtype dtype_named(const ArrayName& name, PyObject* text) {
  const auto* known = std::ranges::find(kDtypeNames, text_of(text));
  if (known == kDtypeNames.end()) refuse_dtype(name, text_of(text));
  return static_cast<Dtype>(known - kDtypeNames.begin());
}

// The capsule is not consumed, so its own destructor releases the array.
void read_capsule(const ArrayName& name, PyObject* pair, Tensor& tensor) {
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
  if (PyObject* dtype = item(pair, 1); dtype != Py_None)
    view.dtype = kDlpackDtypes[static_cast<size_t>(dtype_named(name, dtype))];
  read_dlpack(name, view, tensor);
}

void read_description(const ArrayName& name, PyObject* description, Tensor& tensor) {
  PyObject* shape = item(description, 0);
  const Py_ssize_t rank = PyTuple_Size(shape);
  if (rank < 0) throw PythonError();
  if (rank > kMaxRank)
    fail(Failure::kInvalidValue, name, " has ", rank, " axes, but may have 0 to ", kMaxRank);
  for (Py_ssize_t axis = 0; axis < rank; ++axis) tensor.shape.push_back(integer_of(item(shape, axis)));
  tensor.strides = contiguous_strides(tensor.shape);
  for (int axis = 0; axis < rank && PyTuple_Size(description) > 4; ++axis)
    tensor.strides[axis] = integer_of(item(item(description, 4), axis));

  tensor.dtype = dtype_named(name, item(description, 1));
  tensor.device = device_from_dlpack(name, {static_cast<DLDeviceType>(integer_of(item(description, 2))),
                                            static_cast<int32_t>(integer_of(item(description, 3)))});
  tensor.data = placeholder_address();
}

void read_either(const ArrayName& name, PyObject* array, Tensor& tensor) {
  (PyCapsule_CheckExact(item(array, 0)) ? read_capsule : read_description)(name, array, tensor);
}

Program checked_program(const Call& call, PyObject* options) {
  if (call.arguments().out == nullptr) fail(Failure::kInvalidType, "out is missing, but must be an array");
  check_shapes(call.operation(), call.arguments());
  return Program(call.operation(), call.arguments(), read_options(options));
}

}  // namespace

Object check_exported(PyObject* const* slots) {
  const Call call(slots, read_either);
  const ResultSpec result = check_shapes(call.operation(), call.arguments());
  const auto describe = [](const PartSpec& part) {
    return own(PyTuple_Pack(2, make_shape(part.shape).get(), make_string(name_of(part.dtype)).get()));
  };
  Object first = describe({result.shape, result.dtype});
  if (result.quantized) {
    first = make_quantized(tuple_of(part_specs("out", result.shape, *result.quantized), describe).get(),
                           result.quantized->scheme);
  } else if (!result.strides.empty()) {
    first =
        own(PyTuple_Pack(3, item(first.get(), 0), item(first.get(), 1), make_shape(result.strides).get()));
  }
  return result.second ? make_results(first.get(), describe(*result.second).get()) : std::move(first);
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
    WithoutGil unlocked;
    program.launch(stream, address);
  }
  return share(Py_None);
}

}  // namespace ridgeline::python
