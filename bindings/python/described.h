// Questions about a call that touch no memory. Here an array is a description of one,
//
//   (shape, dtype name, DLPack device type, device index[, strides])
//
// and so is each part of a result, as (shape, dtype name, order of its axes in memory).
#pragma once

#include "core/tensor.h"
#include "dispatch/array_name.h"
#include "python/object.h"

namespace ridgeline::python {

void read_description(const ArrayName& name, PyObject* description, Tensor& tensor);

// Checks the call, and returns a tuple of its results' descriptions.
Object check_described(PyObject* const* slots);

// The same with no checks, for sizes and strides that may be symbolic. Every array is described as plain,
// with its strides and then whether it is quantised. One more argument follows the attributes: a function
// that decides a symbolic condition.
Object infer_described(PyObject* const* slots);

// The kernels that can run the call, as (name, predicted microseconds), with the planned one first. Since
// alignment matters here, an array may also be (DLPack capsule, the dtype that its integers stand for or
// None).
Object list_kernels(PyObject* const* slots);

// Takes (operation, weight), where each array is (its description, its address). Returns the fields of the
// weight's Preparation.
PyObject* plan_prepared(PyObject* module, PyObject* arguments) noexcept;

}  // namespace ridgeline::python
