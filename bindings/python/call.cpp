#include "python/call.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "dispatch/dlpack.h"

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

[[noreturn]] void refuse_type(std::string_view name, PyObject* value, std::string_view needed) {
  PyErr_Clear();
  fail(Failure::kInvalidType, name, " is of type ", type_name(value), ", but must be ", needed);
}

double read_real(std::string_view name, PyObject* value) {
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) refuse_type(name, value, "a real number");
  return number;
}

// A whole float will do. A number beyond 64 bits becomes the nearest that fits, which range checks then
// refuse.
int64_t read_integer(std::string_view name, PyObject* value) {
  using Limits = std::numeric_limits<int64_t>;
  if (PyLong_Check(value)) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow == 0 ? number : (overflow > 0 ? Limits::max() : Limits::min());
  }
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) refuse_type(name, value, "an integer");
  if (number != std::trunc(number))
    fail(Failure::kInvalidValue, name, " is ", number, ", but must be a whole number");
  return std::abs(number) < 0x1p63 ? static_cast<int64_t>(number)
                                   : (number > 0 ? Limits::max() : Limits::min());
}

AttributeValue read_attribute(const AttributeSpec& spec, PyObject* value) {
  AttributeValue read;
  switch (spec.type) {
    case AttributeType::kReal: read.real = read_real(spec.name, value); break;
    case AttributeType::kInteger:
    case AttributeType::kFlag: read.integer = read_integer(spec.name, value); break;
    case AttributeType::kChoice:
      if (!PyUnicode_Check(value)) refuse_type(spec.name, value, "a string");
      read.integer = spec.index_of(text_of(value));
      break;
    case AttributeType::kIntegers: {
      const Object items = own(PySequence_Tuple(value));
      for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i)
        spec.append(read.integers, read_integer(spec.name, item(items.get(), i)));
    }
  }
  return read;
}

bool is_immutable_scalar(PyObject* value) {
  return PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyLong_CheckExact(value) ||
         PyBool_Check(value);
}

bool is_immutable(PyObject* value) {
  if (!PyTuple_CheckExact(value)) return is_immutable_scalar(value);
  for (Py_ssize_t i = 0; i < PyTuple_Size(value); ++i) {
    if (!is_immutable_scalar(item(value, i))) return false;
  }
  return true;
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
  const int format = AttributeSpec::choice("format", kFormatNames).index_of(text_of(item(quantized, 3)));
  return {static_cast<Format>(format), integer_of(item(quantized, 4)), integer_of(item(quantized, 5))};
}

Object make_quantized(PyObject* parts, const Scheme& scheme) {
  const std::string format(scheme.spec().name);
  return own(Py_BuildValue("(OOOsLL)", item(parts, 0), item(parts, 1),
                           PyTuple_Size(parts) > 2 ? item(parts, 2) : Py_None, format.c_str(),
                           static_cast<long long>(scheme.block_rows),
                           static_cast<long long>(scheme.block_columns)));
}

// Most calls pass the very tuple that the last one did. That is kept alive, so its address cannot be reused,
// and it is remembered only if it holds nothing mutable. The GIL guards this.
const Attributes& read_attributes(PyObject* const* slots) {
  const Operation& operation = operation_at(slots[kOperationSlot]);
  PyObject* values = slots[kAttributesSlot];
  static struct {
    const Operation* operation = nullptr;
    PyObject* values = nullptr;
    Attributes parsed;
  } last;
  if (values == last.values && &operation == last.operation) return last.parsed;
  Attributes parsed;
  bool immutable = true;
  for (size_t i = 0; i < operation.attributes.size(); ++i) {
    PyObject* value = item(values, i);
    parsed.push_back(read_attribute(operation.attributes[i], value));
    immutable = immutable && is_immutable(value);
  }
  const Object previous(last.values);
  last = {&operation, immutable ? Py_NewRef(values) : nullptr, parsed};
  return last.parsed;
}

Dtype dtype_named(const ArrayName& name, PyObject* text) {
  const auto* known = std::ranges::find(kDtypeNames, text_of(text));
  if (known == kDtypeNames.end()) refuse_dtype(name, text_of(text));
  return static_cast<Dtype>(known - kDtypeNames.begin());
}

Options read_options(PyObject* options) {
  return {.batch_invariant = item(options, 0) == Py_True,
          .allow_tf32 = item(options, 1) == Py_True,
          .num_sms = count_of(item(options, 2)),
          .num_threads = count_of(item(options, 3)),
          .kernel = text_of(item(options, 4))};
}

PyObject* raise_current_exception(std::string_view operation) noexcept {
  // The names are literals, so they end in a null.
  const char* name = operation.data();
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
