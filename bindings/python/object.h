// Ownership of Python objects, and the passage of errors between Python and C++.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <string>
#include <string_view>

namespace ridgeline::python {

// Thrown when a Python exception is already set.
struct PythonError : std::exception {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

// Takes the result of a call that returns a new reference, or null on failure.
inline Object own(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Object(result);
}

inline Object share(PyObject* object) { return Object(Py_NewRef(object)); }

inline Object attribute(PyObject* object, const char* name) {
  return own(PyObject_GetAttrString(object, name));
}

// Valid while the string lives.
inline std::string_view text_of(PyObject* string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string, &size);
  if (text == nullptr) throw PythonError();
  return {text, static_cast<size_t>(size)};
}

inline Object make_string(std::string_view text) {
  return own(
      PyUnicode_FromStringAndSize(text.empty() ? "" : text.data(), static_cast<Py_ssize_t>(text.size())));
}

inline std::string type_name(PyObject* object) {
  return std::string(text_of(own(PyType_GetName(Py_TYPE(object))).get()));
}

inline int64_t integer_of(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

inline PyObject* item(PyObject* tuple, size_t index) {
  PyObject* found = PyTuple_GetItem(tuple, static_cast<Py_ssize_t>(index));
  if (found == nullptr) throw PythonError();
  return found;
}

template <class Range, class Convert>
Object tuple_of(const Range& range, Convert convert) {
  Object tuple = own(PyTuple_New(static_cast<Py_ssize_t>(std::size(range))));
  Py_ssize_t index = 0;
  for (const auto& element : range) PyTuple_SetItem(tuple.get(), index++, convert(element).release());
  return tuple;
}

}  // namespace ridgeline::python
