#include "python/ndarrays.h"

#include <list>
#include <vector>

#include "python/signature.h"

namespace ridgeline::python {
namespace {

// Its Python objects are set once, under the GIL, and never released.
class NdarrayFramework final : public Framework {
 public:
  explicit NdarrayFramework(PyObject* arguments)
      : type_(reinterpret_cast<PyTypeObject*>(item(arguments, 0))),
        dtype_index_(item(arguments, 1)),
        allocation_(item(arguments, 2)),
        layout_of_(item(arguments, 3)),
        current_stream_(item(arguments, 4)),
        dtype_name_(own(PyUnicode_InternFromString("dtype")).release()) {
    Py_INCREF(arguments);
  }

  bool owns(PyObject* array) const { return PyObject_TypeCheck(array, type_) != 0; }

  void view(PyObject* array, ArrayView& view) const override {
    if (!owns(array)) throw NotDirect();
    const Dtype dtype = dtype_of(array);
    view.tensor = {.dtype = kDlpackDtypes[static_cast<size_t>(dtype)],
                   .shape = view.shape.data(),
                   .strides = view.strides.data()};
    layout_of_ == Py_None ? read_buffer(array, view) : read_layout(array, view);
    for (int axis = 0; axis < view.tensor.ndim; ++axis) {
      if (view.strides[axis] % size_of(dtype) != 0) throw NotDirect();
      view.strides[axis] /= size_of(dtype);
    }
  }

  Object allocation(const ResultType& type, Device device) const override {
    return own(PyObject_CallFunction(allocation_, "OOOi", make_integers(as_dims(type.shape)).get(),
                                     make_string(name_of(type.dtype)).get(), make_integers(type.order).get(),
                                     device.index));
  }

  Object allocate(PyObject* allocation, PyObject* /*neighbour*/, Device /*device*/,
                  std::byte*& address) const override {
    Object array = own(PyObject_CallNoArgs(allocation));
    ArrayView made;
    layout_of_ == Py_None ? read_buffer(array.get(), made) : read_layout(array.get(), made);
    address = static_cast<std::byte*>(made.tensor.data);
    return array;
  }

  void* current_stream(Device device) const override {
    if (current_stream_ == Py_None) return nullptr;
    return pointer_of(own(PyObject_CallFunction(current_stream_, "i", device.index)).get());
  }

 private:
  struct KnownDtype {
    PyObject* object;
    Dtype dtype;
  };

  static void* pointer_of(PyObject* address) {
    void* pointer = PyLong_AsVoidPtr(address);
    if (pointer == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
    return pointer;
  }

  // Nearly all arrays share a few dtype objects, so the first ones that come by are remembered.
  Dtype dtype_of(PyObject* array) const {
    constexpr size_t kMostKnown = 64;
    Object dtype = own(PyObject_GetAttr(array, dtype_name_));
    for (const KnownDtype& known : known_dtypes_) {
      if (known.object == dtype.get()) return known.dtype;
    }
    const int64_t index =
        integer_of(own(PyObject_CallFunctionObjArgs(dtype_index_, dtype.get(), nullptr)).get());
    if (index < 0) throw NotDirect();
    if (known_dtypes_.size() < kMostKnown)
      known_dtypes_.push_back({dtype.release(), static_cast<Dtype>(index)});
    return static_cast<Dtype>(index);
  }

  // It asks for no format string, which ml_dtypes' types lack. The array keeps its memory alive.
  static void read_buffer(PyObject* array, ArrayView& view) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES) != 0) throw PythonError();
    view.tensor.data = buffer.buf;
    view.tensor.device = {kDLCPU, 0};
    view.tensor.ndim = std::min(buffer.ndim, ArrayView::kMostAxes);
    view.read_only = buffer.readonly != 0;
    std::copy_n(buffer.shape, view.tensor.ndim, view.shape.begin());
    std::copy_n(buffer.strides, view.tensor.ndim, view.strides.begin());
    PyBuffer_Release(&buffer);
  }

  void read_layout(PyObject* array, ArrayView& view) const {
    const Object layout = own(PyObject_CallFunctionObjArgs(layout_of_, array, nullptr));
    PyObject* shape = item(layout.get(), 1);
    view.tensor.data = pointer_of(item(layout.get(), 0));
    view.tensor.device = {static_cast<DLDeviceType>(integer_of(item(layout.get(), 3))),
                          static_cast<int32_t>(integer_of(item(layout.get(), 4)))};
    view.tensor.ndim = static_cast<int32_t>(std::min<Py_ssize_t>(PyTuple_Size(shape), ArrayView::kMostAxes));
    for (int axis = 0; axis < view.tensor.ndim; ++axis) {
      view.shape[axis] = integer_of(item(shape, axis));
      view.strides[axis] = integer_of(item(item(layout.get(), 2), axis));
    }
  }

  PyTypeObject* type_;
  PyObject* dtype_index_;
  PyObject* allocation_;
  PyObject* layout_of_;
  PyObject* current_stream_;
  PyObject* dtype_name_;
  mutable std::vector<KnownDtype> known_dtypes_;
};

// A list, since cached calls refer to a framework by its address.
std::list<NdarrayFramework>& frameworks() {
  static std::list<NdarrayFramework> bound;
  return bound;
}

}  // namespace

PyObject* bind_ndarrays(PyObject* /*module*/, PyObject* arguments) noexcept {
  try {
    frameworks().emplace_back(arguments);
    return Py_NewRef(Py_None);
  } catch (...) {
    return raise_current_exception();
  }
}

Object try_ndarrays(PyObject* const* slots) {
  PyObject* first = frameworks().empty() ? nullptr : first_array(slots);
  if (first == nullptr) return nullptr;
  for (const NdarrayFramework& framework : frameworks()) {
    if (!framework.owns(first)) continue;
    try {
      return run(framework, slots, Signature(framework, slots));
    } catch (const NotDirect&) {
      break;
    }
  }
  return nullptr;
}

}  // namespace ridgeline::python
