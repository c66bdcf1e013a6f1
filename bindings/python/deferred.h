// Calls on arrays that have a shape and a dtype, but no memory yet.
#pragma once

#include "python/object.h"

namespace ridgeline::python {

// Takes a call of described arrays, and returns a capsule of an rl_deferred_call.
Object defer(PyObject* const* slots);

// Takes the same, and returns the bytes of workspace that the call needs if its arrays are dense and aligned.
Object dense_workspace(PyObject* const* slots);

}  // namespace ridgeline::python
