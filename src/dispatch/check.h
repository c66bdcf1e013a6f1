// The checks that every call passes before anything is written.
#pragma once

#include "dispatch/schema.h"

namespace ridgeline {

// Everything that can be checked without addresses. `out` may be absent.
ResultSpec check_shapes(const Operation& operation, const Arguments& arguments);

// Null pointers, alignment, and whether `out` can be written without harm to itself or to an input.
void check_memory(const Operation& operation, const Arguments& arguments);

}  // namespace ridgeline
