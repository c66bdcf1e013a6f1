// Reads a call from Python by its operation's schema. Every entry that takes a call begins with
//
//   (operation index, inputs, out, attributes[, options])
//
// where inputs and attributes are tuples in the schema's order and options is a tuple in the order of
// Options. An input or `out` is None, an array, or a quantised array as the tuple
//
//   (data, scales, global scale or None, format, block rows, block columns)
//
// Where there is a second result, it and the first come in a list.
#pragma once

#include "dispatch/argument_store.h"
#include "dispatch/check.h"
#include "dispatch/program.h"
#include "python/object.h"

namespace ridgeline::python {

enum CallSlot : uint8_t { kOperationSlot, kInputsSlot, kOutSlot, kAttributesSlot, kOptionsSlot, kCallSlots };

const Operation& operation_at(PyObject* index);

// Lets instances of a class stand for the tuple in their `_parts`.
PyObject* bind_quantized(PyObject* module, PyObject* type) noexcept;

// The same for prepared weights, which stand for their `_weight`.
PyObject* bind_prepared(PyObject* module, PyObject* type) noexcept;

// What a prepared weight stands for, borrowed; anything else as it is.
PyObject* unprepared(PyObject* object);

// The tuple of a quantised array, borrowed; null for anything else.
PyObject* quantized_fields(PyObject* object);

Scheme read_scheme(PyObject* quantized);

// `parts` is a tuple of the arrays that part_specs asks for.
Object make_quantized(PyObject* parts, const Scheme& scheme);

Object make_results(PyObject* first, PyObject* second);

// Borrowed.
PyObject* list_item(PyObject* list, Py_ssize_t index);
inline PyObject* first_result(PyObject* results) {
  return PyList_CheckExact(results) ? list_item(results, 0) : results;
}

Attributes read_attributes(PyObject* const* slots);

// The arrays are only borrowed: the Python objects must outlive the call.
class Call : public ArgumentStore {
 public:
  // `read(name, object, tensor)` describes an array.
  template <class Read>
  Call(PyObject* const* slots, Read&& read) : Call(slots, read_attributes(slots), read) {}

  template <class Read>
  Call(PyObject* const* slots, const Attributes& values, Read&& read)
      : ArgumentStore(operation_at(slots[kOperationSlot])) {
    attributes() = values;
    for (size_t i = 0; i < operation().inputs.size(); ++i) {
      PyObject* given = item(slots[kInputsSlot], i);
      PyObject* array = unprepared(given);
      add(i, array, read);
      if (array != given) declare_constant(i);
    }
    add_results(slots[kOutSlot], read);
  }

  template <class Read>
  void add_results(PyObject* results, Read&& read) {
    add(kOut, first_result(results), read);
    if (PyList_CheckExact(results)) add(kSecond, list_item(results, 1), read);
  }

  template <class Read>
  void add(size_t slot, PyObject* object, Read&& read) {
    if (object == Py_None) return;
    PyObject* fields = quantized_fields(object);
    if (fields == nullptr)
      return add_plain(slot, [&](const ArrayName& name, Tensor& tensor) { read(name, object, tensor); });
    add_quantized(
        slot, read_scheme(fields), item(fields, 2) != Py_None,
        [&](int part, const ArrayName& name, Tensor& tensor) { read(name, item(fields, part), tensor); });
  }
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
