// Reads a call from Python by its operation's schema. Every entry that takes a call begins with
//
//   (operation index, inputs, out, attributes[, options])
//
// where inputs and attributes are tuples in the schema's order and options is a tuple in the order of
// Options. An input or `out` is None, an array, or a quantised array as the tuple
//
//   (data, scales, global scale or zeros or None, format, block rows, block columns)
//
// A call returns None if it has no result, the result if it has one, and otherwise a list of them.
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

// Lets prepared weights stand for their `_weight`.
PyObject* bind_prepared(PyObject* module, PyObject* type) noexcept;

// What a prepared weight stands for, borrowed; anything else as it is.
PyObject* unprepared(PyObject* object);

// The tuple of a quantised array, borrowed; null for anything else.
PyObject* quantized_fields(PyObject* object);

Scheme read_scheme(PyObject* quantized);

// Makes the tuple of a quantised array. `parts` is a tuple in the order of parts_of.
Object make_quantized(PyObject* parts, const Scheme& scheme);

// The reference is valid until the next call.
const Attributes& read_attributes(PyObject* const* slots);

// The arrays are only borrowed: the Python objects must outlive the call.
class Call : public ArgumentStore {
 public:
  Call(const Operation& operation, const Attributes& values) : ArgumentStore(operation) {
    attributes() = values;
  }

  // `read(name, object, tensor)` describes an array.
  template <class Read>
  Call(PyObject* const* slots, const Attributes& values, Read&& read)
      : Call(operation_at(slots[kOperationSlot]), values) {
    for (size_t i = 0; i < operation().inputs.size(); ++i) {
      PyObject* given = item(slots[kInputsSlot], i);
      PyObject* array = unprepared(given);
      read_argument(i, array, read);
      if (array != given) declare_constant(i);
    }
    if (!operation().results.empty()) read_argument(kFirstResult, slots[kOutSlot], read);
  }

  template <class Read>
  void read_argument(size_t slot, PyObject* object, Read&& read) {
    if (object == Py_None) return;
    PyObject* fields = quantized_fields(object);
    if (fields == nullptr) return read(name(slot), object, add(slot));
    add_quantized(slot, read_scheme(fields), item(fields, 2) != Py_None,
                  [&](int part, const ArrayName& part_name, Tensor& tensor) {
                    read(part_name, item(fields, part), tensor);
                  });
  }
};

Dtype dtype_named(const ArrayName& name, PyObject* text);

Options read_options(PyObject* options);

template <class Numbers>
Object make_integers(const Numbers& numbers) {
  return tuple_of(numbers, [](int64_t number) { return own(PyLong_FromLongLong(number)); });
}

// Sets the Python exception for the C++ one being handled, with the operation's name in front, and returns
// null.
PyObject* raise_current_exception(std::string_view operation = "ridgeline") noexcept;

// Makes a METH_FASTCALL entry of a function that takes a call and may throw.
template <Object (*kBody)(PyObject* const*), Py_ssize_t kArgumentCount>
PyObject* call_entry(PyObject* /*module*/, PyObject* const* slots, Py_ssize_t count) noexcept {
  if (count != kArgumentCount) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", kArgumentCount);
  std::string_view operation = "ridgeline";
  try {
    operation = operation_at(slots[kOperationSlot]).name;
    return kBody(slots).release();
  } catch (...) {
    return raise_current_exception(operation);
  }
}

}  // namespace ridgeline::python
