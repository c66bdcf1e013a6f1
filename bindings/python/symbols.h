// Lets shape rules compute with Python's symbolic integers, such as PyTorch's SymInt.
#pragma once

#include <array>
#include <vector>

#include "core/symbolic_size.h"
#include "python/object.h"

namespace ridgeline::python {

class PythonSymbols final : public Symbols {
 public:
  // `decide(condition)` turns the result of a symbolic comparison into a bool.
  explicit PythonSymbols(PyObject* decide) : decide_(decide) {}

  Size size_of(PyObject* integer) {
    if (PyLong_Check(integer)) return integer_of(integer);
    expressions_.push_back(share(integer));
    return {*this, std::ssize(expressions_) - 1};
  }

  Object object_of(Size size) const {
    return size.is_symbolic() ? share(expressions_[size.value()].get())
                              : own(PyLong_FromLongLong(size.value()));
  }

  Size apply(Operator op, Size left, Size right) override {
    // In the order of Operator.
    constexpr std::array kFunctions = {PyNumber_Add, PyNumber_Subtract, PyNumber_Multiply,
                                       PyNumber_FloorDivide};
    return size_of(
        own(kFunctions[static_cast<size_t>(op)](object_of(left).get(), object_of(right).get())).get());
  }

  bool holds(Comparison comparison, Size left, Size right) override {
    const Object condition = own(PyObject_RichCompare(object_of(left).get(), object_of(right).get(),
                                                      comparison == Comparison::kEqual ? Py_EQ : Py_LT));
    return own(PyObject_CallFunctionObjArgs(decide_, condition.get(), nullptr)).get() == Py_True;
  }

 private:
  PyObject* decide_;
  std::vector<Object> expressions_;
};

}  // namespace ridgeline::python
