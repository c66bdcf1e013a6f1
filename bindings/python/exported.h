// Entries for any framework. Each array is one of
//
//   (DLPack capsule, None or the name of the dtype that its integers stand for)
//   (shape, dtype name, DLPack device type, device index), a dense array with no memory, for `check` and
//   `kernels`
#pragma once

#include "python/object.h"

namespace ridgeline::python {

// (operation, inputs, out, attributes) -> (shape, dtype name) of the result, or of each of its parts
Object check_exported(PyObject* const* slots);

// (operation, inputs, out, attributes, options) -> ((kernel name, predicted microseconds), ...), best first
Object list_kernels(PyObject* const* slots);

// (operation, inputs, out, attributes, options, stream, allocate) -> None
// allocate(bytes) gives a workspace, as (object that owns it, address).
Object run_exported(PyObject* const* slots);

}  // namespace ridgeline::python
