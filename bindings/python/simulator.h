// The simulator's entry points for Python. A work is a dict of Work's fields, a device is a dict of
// Profile's, and enumerations are passed by name. Python has checked their values.
#pragma once

#include "python/object.h"

namespace ridgeline::python {

// (name, batch, latent side, tokens) -> works
Object build_architecture(PyObject* const* slots);

// (works, device, model, vendor constants, efficiencies by class) -> (class's index, us, softmax us, flops,
// bytes) for each
Object simulate_works(PyObject* const* slots);

// (works, activities, host waits, stream waits, device or None, vendor constants) -> (cause, operation, us)
// for each
Object explain_timeline(PyObject* const* slots);

Object class_names();

}  // namespace ridgeline::python
