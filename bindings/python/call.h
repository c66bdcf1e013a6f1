// Reads a call from Python by its operation's schema. Every entry that takes a call begins with
//
//   (operation index, inputs, out, attributes[, options])
//
// where inputs and attributes are tuples in the schema's order and options is a tuple in the order of
// Options.
#pragma once

#include <array>

#include "ops/program.h"
#include "python/object.h"

namespace ridgeline::python {

enum CallSlot : uint8_t { kOperationSlot, kInputsSlot, kOutSlot, kAttributesSlot, kOptionsSlot, kCallSlots };

const Operation& operation_at(PyObject* index);

// The arrays are only borrowed: the Python objects must outlive the call.
class Call {
 public:
  // `read(name, object, tensor)` describes an array that is not None.
  template <class Read>
  Call(PyObject* const* slots, Read&& read) : operation_(operation_at(slots[kOperationSlot])) {
    for (size_t i = 0; i < operation_.inputs.size(); ++i) {
      if (PyObject* input = item(slots[kInputsSlot], i); input != Py_None) {
        read(operation_.inputs[i].name, input, inputs_[i]);
        arguments_.inputs[i] = &inputs_[i];
      }
    }
    if (slots[kOutSlot] != Py_None) read("out", slots[kOutSlot], add_out());
    read_attributes(slots[kAttributesSlot]);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() = default;

  const Operation& operation() const { return operation_; }
  const Arguments& arguments() const { return arguments_; }

  Tensor& add_out() {
    arguments_.out = &out_;
    return out_;
  }

 private:
  void read_attributes(PyObject* values);

  const Operation& operation_;
  Arguments arguments_;
  std::array<Tensor, kMaxInputs> inputs_;
  Tensor out_;
};

Options read_options(PyObject* options);

Object make_shape(const Dims& shape);

// Sets the Python exception for the C++ one being handled, with the operation's name in front, and returns
// null.
PyObject* raise_current_exception(const Operation* operation) noexcept;

// Makes a METH_FASTCALL entry of a function that takes a call and may throw.
template <Object (*kBody)(PyObject* const*), Py_ssize_t kArgumentCount>
PyObject* call_entry(PyObject* /*module*/, PyObject* const* slots, Py_ssize_t count) noexcept {
  if (count != kArgumentCount) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", kArgumentCount);
  const Operation* operation = nullptr;
  try {
    operation = &operation_at(slots[kOperationSlot]);
    return kBody(slots).release();
  } catch (...) {
    return raise_current_exception(operation);
  }
}

}  // namespace ridgeline::python
