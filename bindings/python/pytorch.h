// Entries for PyTorch tensors, through DLPack's C exchange API and a few Python callables: no PyTorch header
// or symbol is involved, so one binary serves every release.
#pragma once

#include "python/object.h"

namespace ridgeline::python {

// Takes (tensor types, dtypes in the order of Dtype, empty_strided or None for each DeviceKind,
// three interceptors, is_autocast_enabled, is_grad_enabled, increment_version, forward_ad module). An
// interceptor returns something true while PyTorch must see every operation.
PyObject* bind_torch(PyObject* module, PyObject* arguments) noexcept;

// Runs a call from inside one of the registered operators.
Object run_torch(PyObject* const* slots);

// The same, but returns NotImplemented unless these are plain tensors for which PyTorch's dispatcher would do
// nothing but call run_torch.
Object try_torch(PyObject* const* slots);

// For a caller that has not looked at its quantised arrays' types. It also gives NotImplemented unless their
// data has the format's own type and their scales are fp32.
Object try_torch_guessing(PyObject* const* slots);

}  // namespace ridgeline::python
