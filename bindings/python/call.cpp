#include "python/call.h"

#include <algorithm>
#include <limits>

#include "core/error.h"

namespace ridgeline::python {
namespace {

// A Python class whose instances stand for one of their attributes.
class Wrapper {
 public:
  PyObject* bind(PyObject* type, const char* attribute) noexcept {
    attribute_ = PyUnicode_InternFromString(attribute);
    if (attribute_ == nullptr) return nullptr;
    type_ = Py_NewRef(type);
    return Py_NewRef(Py_None);
  }

  PyObject* unwrap(PyObject* object) const {
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != type_) return object;
    PyObject* content = own(PyObject_GetAttr(object, attribute_)).release();
    Py_DECREF(content);  // The instance keeps it alive.
    return content;
  }

 private:
  PyObject* type_ = nullptr;
  PyObject* attribute_ = nullptr;
};

// Set once, under the GIL, and never released.
Wrapper quantized_class;
Wrapper prepared_class;

AttributeValue read_attribute(const AttributeSpec& spec, PyObject* value) {
  if (spec.is_choice()) {
    if (!PyUnicode_Check(value))
      fail(Failure::kInvalidType, spec.name, " is of type ", type_name(value), ", but must be a string");
    return {.choice = spec.index_of(text_of(value))};
  }
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    fail(Failure::kInvalidType, spec.name, " is of type ", type_name(value), ", but must be a real number");
  }
  return {.number = number};
}

int count_of(PyObject* number) {
  return static_cast<int>(std::clamp<int64_t>(integer_of(number), -1, std::numeric_limits<int>::max()));
}

PyObject* exception_type(Failure failure) {
  if (failure == Failure::kInvalidValue) return PyExc_ValueError;
  return failure == Failure::kInvalidType ? PyExc_TypeError : PyExc_RuntimeError;
}

}  // namespace

const Operation& operation_at(PyObject* index) {
  const int64_t position = integer_of(index);
  if (position < 0 || position >= std::ssize(all_operations()))
    fail(Failure::kInvalidValue, "no such operation");
  return *all_operations()[position];
}

PyObject* bind_quantized(PyObject* /*module*/, PyObject* type) noexcept {
  return quantized_class.bind(type, "_parts");
}

PyObject* bind_prepared(PyObject* /*module*/, PyObject* type) noexcept {
  return prepared_class.bind(type, "_weight");
}

PyObject* unprepared(PyObject* object) { return prepared_class.unwrap(object); }

PyObject* quantized_fields(PyObject* object) {
  constexpr Py_ssize_t kFields = 6;
  object = quantized_class.unwrap(object);
  return PyTuple_CheckExact(object) && PyTuple_Size(object) == kFields ? object : nullptr;
}

Scheme read_scheme(PyObject* quantized) {
  const int format = read_attribute({"format", kFormatNames}, item(quantized, 3)).choice;
  return {static_cast<Format>(format), integer_of(item(quantized, 4)), integer_of(item(quantized, 5))};
}

Object make_quantized(PyObject* parts, const Scheme& scheme) {
  const std::string format(scheme.spec().name);
  return own(Py_BuildValue("(OOOsLL)", item(parts, 0), item(parts, 1),
                           PyTuple_Size(parts) > 2 ? item(parts, 2) : Py_None, format.c_str(),
                           static_cast<long long>(scheme.block_rows),
                           static_cast<long long>(scheme.block_columns)));
}

Object make_results(PyObject* first, PyObject* second) { return own(Py_BuildValue("[OO]", first, second)); }

PyObject* list_item(PyObject* list, Py_ssize_t index) {
  PyObject* found = PyList_GetItem(list, index);
  if (found == nullptr) throw PythonError();
  return found;
}

// Most calls pass the very tuple that the last one did. That is kept alive, so its address cannot be reused,
// and it is remembered only if it holds nothing mutable. The GIL guards this.
Attributes read_attributes(PyObject* const* slots) {
  const Operation& operation = operation_at(slots[kOperationSlot]);
  PyObject* values = slots[kAttributesSlot];
  static struct {
    const Operation* operation = nullptr;
    PyObject* values = nullptr;
    Attributes parsed;
  } last;
  if (values == last.values && &operation == last.operation) return last.parsed;
  Attributes parsed{};
  bool immutable = true;
  for (size_t i = 0; i < operation.attributes.size(); ++i) {
    PyObject* value = item(values, i);
    parsed[i] = read_attribute(operation.attributes[i], value);
    immutable = immutable && (PyFloat_CheckExact(value) || PyUnicode_CheckExact(value));
  }
  if (immutable) {
    const Object previous(last.values);
    last = {&operation, Py_NewRef(values), parsed};
  }
  return parsed;
}

Options read_options(PyObject* options) {
  return {.batch_invariant = item(options, 0) == Py_True,
          .allow_tf32 = item(options, 1) == Py_True,
          .num_sms = count_of(item(options, 2)),
          .num_threads = count_of(item(options, 3)),
          .kernel = text_of(item(options, 4))};
}

Object make_shape(const Dims& shape) {
  return tuple_of(shape, [](int64_t size) { return own(PyLong_FromLongLong(size)); });
}

PyObject* raise_current_exception(const Operation* operation) noexcept {
  // The names are literals, so they end in a null.
  const char* name = operation != nullptr ? operation->name.data() : "ridgeline";
  try {
    throw;
  } catch (const PythonError&) {
    return nullptr;
  } catch (const Exception& error) {
    return PyErr_Format(exception_type(error.failure()), "%s: %s", name, error.what());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s: %s", name, error.what());
  }
}

}  // namespace ridgeline::python
