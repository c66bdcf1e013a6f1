// Calls on NumPy's and CuPy's arrays, and on ridgeline's own DeviceArray.
#pragma once

#include "python/object.h"

namespace ridgeline::python {

// Takes (array type, dtype_index, allocation, layout_of, current_stream):
//
//   dtype_index(dtype)                       its index among ridgeline's dtypes, or -1
//   allocation(shape, dtype, order, device)  a function of no arguments that makes such an array
//   layout_of(array)                         (address, shape, strides in bytes, DLPack device type, index)
//   current_stream(device)                   the stream's address
//
// `layout_of` is None for NumPy, whose arrays are on the host and have the buffer protocol. `current_stream`
// is None where there are no streams.
PyObject* bind_ndarrays(PyObject* module, PyObject* arguments) noexcept;

// Runs the call if its arrays are all of one bound type, and can be read in place. Otherwise it returns null.
Object try_ndarrays(PyObject* const* slots);

}  // namespace ridgeline::python
