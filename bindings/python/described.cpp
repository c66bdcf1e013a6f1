#include "python/described.h"

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "dispatch/prepare.h"
#include "python/call.h"
#include "python/symbols.h"

namespace ridgeline::python {
namespace {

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

// Returns the rank.
int read_dtype_and_device(const ArrayName& name, PyObject* description, Tensor& tensor) {
  const Py_ssize_t rank = PyTuple_Size(item(description, 0));
  if (rank < 0) throw PythonError();
  if (rank > kMaxRank)
    fail(Failure::kInvalidValue, name, " has ", rank, " axes, but may have 0 to ", kMaxRank);
  tensor.dtype = dtype_named(name, item(description, 1));
  tensor.device = device_from_dlpack(name, {static_cast<DLDeviceType>(integer_of(item(description, 2))),
                                            static_cast<int32_t>(integer_of(item(description, 3)))});
  tensor.data = placeholder_address();
  return static_cast<int>(rank);
}

Object describe_results(const ResultTypes& types, const PythonSymbols& symbols) {
  const auto describe = [&](const ResultType& part) {
    const Object shape = tuple_of(part.shape, [&](Size size) { return symbols.object_of(size); });
    const Object order = make_integers(part.order.empty() ? row_major(part.shape.size()) : part.order);
    return own(PyTuple_Pack(3, shape.get(), make_string(name_of(part.dtype)).get(), order.get()));
  };
  return tuple_of(types, [&](const ResultType& type) {
    return type.quantized ? make_quantized(tuple_of(parts_of(type), describe).get(), type.quantized->scheme)
                          : describe(type);
  });
}

}  // namespace

void read_description(const ArrayName& name, PyObject* description, Tensor& tensor) {
  const int rank = read_dtype_and_device(name, description, tensor);
  for (int axis = 0; axis < rank; ++axis)
    tensor.shape.push_back(integer_of(item(item(description, 0), axis)));
  tensor.strides = contiguous_strides(tensor.shape);
  for (int axis = 0; axis < rank && PyTuple_Size(description) > 4; ++axis)
    tensor.strides[axis] = integer_of(item(item(description, 4), axis));
}

Object check_described(PyObject* const* slots) {
  const Call call(slots, read_attributes(slots), read_description);
  return describe_results(check_shapes(call.arguments()), PythonSymbols(Py_None));
}

Object infer_described(PyObject* const* slots) {
  PythonSymbols symbols(slots[kOptionsSlot]);
  const Quantized unread_parts;
  std::vector<SymbolicLayout> layouts;
  layouts.reserve(kMaxInputs + 1);
  const Operation& operation = operation_at(slots[kOperationSlot]);
  Call call(operation, read_attributes(slots));
  const auto read = [&](size_t slot, PyObject* description) {
    if (description == Py_None) return;
    Tensor& tensor = call.add(slot);
    SymbolicLayout& layout = layouts.emplace_back();
    const int rank = read_dtype_and_device(call.name(slot), description, tensor);
    for (int axis = 0; axis < rank; ++axis) {
      const Size size = symbols.size_of(item(item(description, 0), axis));
      layout.shape.push_back(size);
      layout.strides.push_back(symbols.size_of(item(item(description, 4), axis)));
      tensor.shape.push_back(size.is_symbolic() ? -1 : size.value());
    }
    tensor.symbolic = &layout;
    if (item(description, 5) == Py_True) tensor.parts = &unread_parts;
  };
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    read(i, item(slots[kInputsSlot], i));
    if (call.arguments().inputs[i] == nullptr && !operation.inputs[i].optional)
      fail(Failure::kInvalidType, operation.inputs[i].name, " is missing, but must be an array");
  }
  if (operation.results.empty()) return describe_results({}, symbols);
  read(Call::kFirstResult, slots[kOutSlot]);
  if (operation.results[0].required && call.arguments().out() == nullptr)
    fail(Failure::kInvalidType, "out is missing, but must be an array");
  return describe_results(operation.infer(call.arguments()), symbols);
}

Object list_kernels(PyObject* const* slots) {
  const auto read_either = [](const ArrayName& name, PyObject* array, Tensor& tensor) {
    (PyCapsule_CheckExact(item(array, 0)) ? read_capsule : read_description)(name, array, tensor);
  };
  const Call call(slots, read_attributes(slots), read_either);
  require_results(call.arguments(), check_shapes(call.arguments()));
  const Program program(call.arguments(), read_options(slots[kOptionsSlot]));
  return tuple_of(program.kernels(), [](const KernelEstimate& kernel) {
    return own(Py_BuildValue("(sd)", kernel.name.c_str(), kernel.microseconds));
  });
}

PyObject* plan_prepared(PyObject* /*module*/, PyObject* arguments) noexcept try {
  // The weight is read as the only input of a schema of its own, so that errors call it "weight".
  static constexpr InputSpec kWeight[] = {{.name = "weight"}};
  static constexpr Operation kPrepare{.name = "prepare", .inputs = kWeight};
  Call call(kPrepare, {});
  call.read_argument(0, item(arguments, 1), [&](const ArrayName& name, PyObject* part, Tensor& tensor) {
    read_description(name, item(part, 0), tensor);
    tensor.data += static_cast<uintptr_t>(integer_of(item(part, 1))) % kWorkspaceAlignment;
  });
  const Preparation preparation =
      plan_preparation(operation_at(item(arguments, 0)), *call.arguments().inputs[0]);
  const Object layouts = tuple_of(preparation.parts, [](const PartLayout& layout) {
    return own(
        Py_BuildValue("(OL)", make_integers(layout.order).get(), static_cast<long long>(layout.pitch)));
  });
  return Py_BuildValue("(OO)", layouts.get(), preparation.transforms_filters ? Py_True : Py_False);
} catch (...) {
  return raise_current_exception("prepare");
}

}  // namespace ridgeline::python
